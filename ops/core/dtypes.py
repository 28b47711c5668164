"""PyTorch's rules for the dtype of a result, of the arithmetic behind it, and for converting between them."""

from __future__ import annotations

import functools
import math

import torch

from .language import jit, tl
from .plan import Decline, InRange, Number, Plan, Scalar, Tensor, Unsupported, kind_of, real

HALVES = (torch.float16, torch.bfloat16)

promote = functools.cache(torch.promote_types)


@jit
def convert(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert as PyTorch does: to and from half precision through fp32, and to small integers through wide ones."""
    if value.dtype != DTYPE:
        if value.dtype.is_fp16() or value.dtype.is_bf16() or DTYPE.is_fp16() or DTYPE.is_bf16():
            value = value.to(tl.float32)
        if value.dtype.is_floating() and DTYPE.is_int() and not DTYPE.is_bool():
            value = value.to(tl.int32 if DTYPE.is_int_signed() and not DTYPE.is_int64() else tl.int64)
        value = value.to(DTYPE)
    return value


@jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not in fp32."""
    a, b = tl.broadcast(a, tl.cast(b, a.dtype))
    return a / b if a.dtype.is_fp64() else tl.div_rn(a, b)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    if dtype in HALVES:
        return torch.float32
    return torch.int8 if dtype == torch.bool else dtype


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return _category(source) <= _category(target)


def result_type(*operands: Tensor | Scalar) -> torch.dtype:
    """Tensors with dimensions outrank 0-d tensors, which outrank Python numbers, unless of a higher category."""
    ranks: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        rank = 0 if operand.shape else 2 if isinstance(operand, Scalar) and operand.wrapped else 1
        seen = ranks[rank]
        ranks[rank] = operand.dtype if seen is None else promote(seen, operand.dtype)
    return max([dtype for dtype in ranks if dtype is not None], key=_category)


def guard_fits(plan: Plan, scalar: Scalar, dtype: torch.dtype, negated: bool = False) -> None:
    """Leave the call to PyTorch whenever converting the scalar, or its negative, to `dtype` overflows."""
    if dtype != torch.bool and dtype != torch.float64:
        low, high = _limits(scalar.dtype.is_floating_point, dtype)
        low, high = (-high, -low) if negated else (low, high)
        plan.ranges.append(InRange(scalar.slot, low, high, finite=not dtype.is_floating_point))


def held_as(value: float, dtype: torch.dtype) -> Number:
    """A keyed scalar as a kernel argument, after the conversion to `dtype` that PyTorch's kernel gives it."""
    low, high = _limits(isinstance(value, float), dtype)
    if not low <= value <= high and (math.isfinite(value) or not dtype.is_floating_point):
        raise Decline("scalar out of range")
    if not dtype.is_floating_point:
        return Number(int(value), kind_of("i64", 1))
    if dtype in HALVES and math.isfinite(value):
        info = torch.finfo(dtype)
        step = math.ldexp(info.eps, math.frexp(max(abs(value), info.tiny))[1] - 1)
        value = round(value / step) * step
    return real(value, compute_type(dtype))


@functools.cache
def _limits(from_float: bool, dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if from_float and not dtype.is_floating_point:
        return info.min, min(info.max, 2**63 - 1024)  # the largest double in int64
    # An unsigned type takes negative integers too, and wraps them.
    return info.min or -info.max, info.max


def require_movable(plan: Plan, *dtypes: torch.dtype) -> None:
    """Programs move tensors of any dtype, and PyTorch does inside its own ops, so strict mode lets those pass."""
    try:
        plan.device.require_dtypes(*dtypes)
    except Unsupported as reason:
        raise Decline(*reason.args) from None


def as_bits(tensor: Tensor) -> Tensor:
    """Elements move as integers. That keeps a NaN's bits, and one kernel serves several dtypes."""
    return tensor.retyped(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))
