"""Division on the pointwise engine: correctly rounded, rounded towards zero, or rounded down as Python's `//` is."""

from __future__ import annotations

import torch

from ..core.dtypes import compute_type, convert, divide, guard_fits, result_type
from ..core.example import Example
from ..core.language import jit, tl
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register_with_in_place
from ..engines.pointwise import elementwise


@jit
def _towards_zero(quotient: tl.tensor) -> tl.tensor:
    return tl.where(quotient < 0, tl.ceil(quotient), tl.floor(quotient))


@jit
def _truncating(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _towards_zero(divide(a, b)) if a.dtype.is_floating() else a // b


# Where PyTorch rounds on the way decides which integer comes out, so the next three round where it does.
@jit
def _truncating_fp16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _towards_zero(convert(divide(a, b), tl.float16).to(tl.float32))


@jit
def _truncating_bf16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _towards_zero(convert(divide(a, b), tl.bfloat16).to(tl.float32))


@jit
def _truncating_by_reciprocal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _towards_zero(a * divide(tl.full((), 1, b.dtype), b))


@jit
def _flooring(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    if a.dtype.is_floating():
        # Rounding can carry a quotient up to the next integer, as in 1 // 0.1. The exact remainder shows when it has.
        quotient = tl.floor(divide(a, b))
        remainder = tl.where(quotient == 0, a, tl.fma(-quotient, b, a))
        quotient = tl.where((tl.abs(a) == float("inf")) & (b != 0), float("nan"), quotient)
    else:
        quotient = a // b
        remainder = a - quotient * b
    return tl.where(((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0)), quotient - 1, quotient)


_TRUNCATING_HALVES = {torch.float16: _truncating_fp16, torch.bfloat16: _truncating_bf16}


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
        function = _flooring if mode else divide
    elif common.is_floating_point and isinstance(b, Scalar) and plan.device.type != "cpu":
        function = _truncating_by_reciprocal
    else:
        function = _TRUNCATING_HALVES.get(common, _truncating) if b.shape or plan.device.type != "cpu" else _truncating
    return elementwise(plan, function, (a, b), common, in_place=in_place)


@register_with_in_place("floor_divide", "div")
def floor_divide(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, in_place: bool = False) -> Tensor:
    return div(plan, a, b, "floor", in_place)
