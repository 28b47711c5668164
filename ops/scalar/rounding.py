"""Rounding to an integer, of a number or of a quotient, and what such a quotient leaves over."""

from __future__ import annotations

from ..core.dtypes import convert, divide
from ..core.language import jit, tl
from . import libdevice


@jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x) if x.dtype.is_floating() else x


@jit
def ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x) if x.dtype.is_floating() else x


@jit
def nearest(x: tl.tensor) -> tl.tensor:
    return libdevice.rint(x) if x.dtype.is_floating() else x


@jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x) if x.dtype.is_floating() else x


@jit
def truncating(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return trunc(divide(a, b)) if a.dtype.is_floating() else a // b


# Where PyTorch rounds on the way decides which integer comes out, so the next three round where it does.
@jit
def truncating_fp16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return trunc(convert(divide(a, b), tl.float16).to(tl.float32))


@jit
def truncating_bf16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return trunc(convert(divide(a, b), tl.bfloat16).to(tl.float32))


@jit
def truncating_by_reciprocal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return trunc(a * divide(tl.full((), 1, b.dtype), b))


@jit
def flooring(a: tl.tensor, b: tl.tensor) -> tl.tensor:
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


@jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """It has the sign of the divisor, as Python's has."""
    rest = libdevice.fmod(a, b) if a.dtype.is_floating() else a - a // b * b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
