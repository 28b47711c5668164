"""`logsumexp` in one reading: max(x) + log(sum(exp(x - max(x))))."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.dtypes import HALVES, compute_type
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, require
from ..core.registry import register
from ..engines.combiners import exponentials
from ..engines.reduction import Reduction, axes_of, chain_for, reduce


@jit
def _logarithm(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    top, total = state
    return (top + tl.log(total),)


@register("logsumexp", "logsumexp", covers="Any set of dimensions; floats, and integers with a float result")
def logsumexp(plan: Plan, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    dtype = x.dtype if x.dtype.is_floating_point else torch.get_default_dtype()
    plan.device.require_dtypes(x.dtype, dtype)
    require(bool(dims) or keepdim or not x.shape)
    reduction = Reduction(
        exponentials(dtype in HALVES, _logarithm), dtype, (compute_type(dtype),) * 2, chain_for(dtype)
    )
    return reduce(plan, reduction, x, axes_of(x, dims, keepdim), dtype)[0]
