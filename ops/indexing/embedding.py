"""The gradient of `embedding`: each row of the table sums the gradients of the tokens that chose it."""

from __future__ import annotations

import torch

from ..core.example import Example
from ..core.plan import Plan, Tensor, integer, require
from ..core.registry import register
from ..engines.indirect import Lookup
from ..engines.pointwise import identity, map_elements
from ..engines.segments import sum_segments
from .arguments import INDEX_DTYPES, require_on_device

_EXAMPLE = Example(lambda x: dict(indices=x.like(x.shape[:-1], torch.int64), num_weights=32000, padding_idx=-1))


@register(
    "embedding_dense_backward",
    "embedding",
    backward=True,
    example=_EXAMPLE,
    covers="`padding_idx` and `scale_grad_by_freq`",
)
def embedding_backward(
    plan: Plan, grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    require_on_device(plan, grad, indices)
    require(grad.dtype.is_floating_point and indices.dtype in INDEX_DTYPES and num_weights > 0)
    require(bool(grad.shape) and grad.shape[:-1] == indices.shape)
    out = plan.allocate(grad.dtype, (num_weights, grad.shape[-1]))
    map_elements(plan, identity, out, [integer(0)], out.dtype)
    rows = [Lookup(indices, num_weights, out.strides[0])]
    sum_segments(plan, out, grad, rows, len(indices.shape), onto=False, mean=scale_grad_by_freq, skipped=padding_idx)
    return out
