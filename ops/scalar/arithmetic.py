"""Sums, products and signs."""

from __future__ import annotations

from ..core.dtypes import divide
from ..core.language import jit, tl


@jit
def add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@jit
def subtract(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a - alpha * b


@jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def negate(a: tl.tensor) -> tl.tensor:
    # Triton's minus subtracts from zero, which loses the sign of a zero.
    return a * -1.0 if a.dtype.is_floating() else -a


@jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@jit
def sign(x: tl.tensor) -> tl.tensor:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, so that weights of 0 and 1 give the ends exactly."""
    return tl.where(tl.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@jit
def addcmul(x: tl.tensor, a: tl.tensor, b: tl.tensor, value: tl.tensor) -> tl.tensor:
    """One multiply-add, whose factors are those that PyTorch takes on a GPU."""
    return x + tl.where(value == 1, a, value) * tl.where(value == 1, b, a * b)


@jit
def addcdiv(x: tl.tensor, a: tl.tensor, b: tl.tensor, value: tl.tensor) -> tl.tensor:
    return x + value * divide(a, b)


@jit
def dropout_backward(grad: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return mask * grad * scale


@jit
def mse_loss_backward(grad: tl.tensor, x: tl.tensor, target: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return scale * (x - target) * grad
