"""Sums on the reduction engine."""

from collections.abc import Sequence

import torch

from .plan import Plan, Tensor
from .reduction import reduce_dims
from .registry import register


@register("sum.dim_IntList", "sum")
def sum_dims(plan: Plan, x: Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    plan.device.require_dtypes(x.dtype, dtype)
    return reduce_dims(plan, x, dims, keepdim, dtype)
