"""`cumsum` on the scan engine."""

import torch

from ..core.dtypes import compute_type
from ..core.plan import Plan, Tensor, require
from ..core.registry import register
from ..engines.scan import running_sums


@register("cumsum", "cumsum", covers="Any dimension, `dtype`, integer promotion. Half precision adds up in fp32")
def cumsum(plan: Plan, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    dtype, rank = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64), max(1, len(x.shape))
    plan.device.require_dtypes(x.dtype, dtype)
    require(dtype != torch.bool and -rank <= dim < rank)
    total = compute_type(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32
    if plan.device.type == "cpu" and dtype == torch.float32:
        total = torch.float64  # as in PyTorch's CPU kernel alone
    out = plan.allocate(dtype, x.shape)
    running_sums(plan, x, dim % rank, out, total)
    return out
