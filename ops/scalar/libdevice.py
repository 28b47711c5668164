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
