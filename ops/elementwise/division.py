"""Division on the pointwise engine: correctly rounded, rounded towards zero, or rounded down as Python's `//` is."""

from __future__ import annotations

import torch

from ..core.dtypes import compute_type, divide, guard_fits, result_type
from ..core.example import Example
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register_with_in_place
from ..engines.pointwise import elementwise
from ..scalar import rounding

_TRUNCATING_HALVES = {torch.float16: rounding.truncating_fp16, torch.bfloat16: rounding.truncating_bf16}


@register_with_in_place("div.Tensor", "div", covers="`/`, `//` and both rounding modes")
@register_with_in_place("div.Tensor_mode", "div", example=Example(lambda x: dict(rounding_mode="floor")))
def div(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, mode: str | None = None, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(a.dtype, b.dtype)
    common = result_type(a, b)
    require(mode is None or (mode in ("trunc", "floor") and common != torch.bool))
    if mode is None and not common.is_floating_point:
        common = torch.get_default_dtype()
    if isinstance(b, Scalar) and common.is_floating_point:
        # PyTorch takes the reciprocal first, which is still in range.
        guard_fits(plan, b, compute_type(common))

    if mode != "trunc":
        function = rounding.flooring if mode else divide
    elif common.is_floating_point and isinstance(b, Scalar) and plan.device.type != "cpu":
        function = rounding.truncating_by_reciprocal
    elif b.shape or plan.device.type != "cpu":
        function = _TRUNCATING_HALVES.get(common, rounding.truncating)
    else:
        function = rounding.truncating
    return elementwise(plan, function, (a, b), common, in_place=in_place)


@register_with_in_place("floor_divide", "div")
def floor_divide(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, in_place: bool = False) -> Tensor:
    return div(plan, a, b, "floor", in_place)
