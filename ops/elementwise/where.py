"""`where` and `masked_fill` on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import guard_fits, promote, result_type
from ..core.example import Example
from ..core.overlap import write_in_place
from ..core.plan import Decline, Plan, Scalar, Tensor, require
from ..core.registry import register, register_with_in_place
from ..core.strides import broadcast_shape, result_strides
from ..engines.pointwise import map_elements, promoted
from ..scalar.logic import choose


@register("where.self", "where", covers="Broadcasting, type promotion and scalars")
def where(plan: Plan, condition: Tensor | Scalar, a: Tensor | Scalar, b: Tensor | Scalar) -> Tensor:
    if condition.dtype == torch.uint8:
        raise Decline("deprecated uint8 condition")
    require(condition.dtype == torch.bool)
    plan.device.require_dtypes(a.dtype, b.dtype)
    common, shape = result_type(a, b), broadcast_shape((condition, a, b))
    out = plan.allocate(common, shape, result_strides([condition, promoted(a, common), promoted(b, common)], shape))
    map_elements(plan, choose, out, [condition, a, b], common)
    return out


@register_with_in_place("masked_fill.Scalar", "masked_fill", covers="One launch. The value is a number or a 0-d tensor")
@register_with_in_place("masked_fill.Tensor", "masked_fill", example=Example(lambda x: dict(value=x.like(()))))
def masked_fill(plan: Plan, x: Tensor, mask: Tensor, value: Tensor | Scalar, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype, value.dtype)
    require(isinstance(x, Tensor) and isinstance(mask, Tensor) and mask.dtype == torch.bool and not value.shape)
    if isinstance(value, Scalar):
        guard_fits(plan, value, x.dtype)
    elif not _always_fits(value.dtype, x.dtype):
        raise Decline("value of a wider dtype")  # only PyTorch's kernel reads it on the host, and raises on overflow
    shape = broadcast_shape((x, mask))
    if in_place:
        require(shape == x.shape)
        write_in_place(plan, x, (mask, value))
    out = x if in_place else plan.allocate(x.dtype, shape)
    map_elements(plan, choose, out, [mask, value, x], x.dtype)
    return out


def _always_fits(source: torch.dtype, target: torch.dtype) -> bool:
    return promote(source, target) == target and (target != torch.float16 or source.itemsize <= 2)
