"""Functions from the vendor's maths library, as accurate as PyTorch's. No other module calls `libdevice`."""

from __future__ import annotations

from ..core.language import jit, libdevice, tl


@jit
def exp(x: tl.tensor) -> tl.tensor:
    """The error of `tl.exp` grows with |x|."""
    return libdevice.exp(x)


@jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    x, exponent = tl.broadcast(x, exponent)
    return libdevice.pow(x, exponent)


@jit
def exp2(x: tl.tensor) -> tl.tensor:
    return libdevice.exp2(x)


@jit
def expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@jit
def log2(x: tl.tensor) -> tl.tensor:
    return libdevice.log2(x)


@jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@jit
def erf(x: tl.tensor) -> tl.tensor:
    return libdevice.erf(x)


@jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x)


@jit
def rint(x: tl.tensor) -> tl.tensor:
    """Halves go to the even neighbour."""
    return libdevice.rint(x)


@jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Exact, which `%` is not."""
    a, b = tl.broadcast(a, b)
    return libdevice.fmod(a, b)
