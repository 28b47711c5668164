"""Sums and means on the reduction engine."""

from collections.abc import Sequence

import torch

from ..core.plan import Plan, Tensor, require
from ..core.registry import register
from ..engines.reduction import reduce_dims

_COVERS = "Any set of dimensions or the whole tensor, `keepdim`, `dtype`, integer promotion"


@register("sum.dim_IntList", "sum", covers=_COVERS)
def sum_dims(plan: Plan, x: Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    plan.device.require_dtypes(x.dtype, dtype)
    return reduce_dims(plan, x, dims, keepdim, dtype)


@register("mean.dim", "mean", covers=_COVERS)
def mean_dims(plan: Plan, x: Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or x.dtype
    plan.device.require_dtypes(x.dtype, dtype)
    require(dtype.is_floating_point)
    # PyTorch's CPU kernel alone converts to fp32 instead of to a half-precision `dtype`.
    return reduce_dims(plan, x, dims, keepdim, dtype, mean=True, round_first=plan.device.type != "cpu")
