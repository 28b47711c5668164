"""The powers that need no logarithm."""

from __future__ import annotations

from ..core.dtypes import divide
from ..core.language import jit, tl


@jit
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@jit
def cube(x: tl.tensor) -> tl.tensor:
    return x * x * x


@jit
def root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype.is_fp64() else tl.sqrt_rn(x)


@jit
def inverse_root(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@jit
def inverse(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, x.dtype), x)


@jit
def inverse_square(x: tl.tensor) -> tl.tensor:
    return inverse(x * x)


@jit
def integer_power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = x * 0 + 1
    while exponent > 0:
        if exponent % 2 == 1:
            result *= x
        x *= x
        exponent //= 2
    return result
