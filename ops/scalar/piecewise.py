"""ReLU and the other activations with kinks. Each passes a NaN on, and has PyTorch's gradient at a kink and at NaN."""

from __future__ import annotations

from ..core.dtypes import divide
from ..core.language import jit, tl


@jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0, x)


@jit
def relu_keeping_zeros(x: tl.tensor) -> tl.tensor:
    """-0.0 stays as it is, as on the CPU. A GPU's maximum takes it to be less than 0.0."""
    return tl.where(x < 0, 0, x)


@jit
def threshold_backward(x: tl.tensor, grad: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x <= threshold, 0, grad)


@jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return minimum(maximum(x, low), high)


@jit
def clamp_keeping_zeros(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    clamped = clamp(x, low, high)
    return tl.where(clamped == x, x, clamped)


@jit
def hardtanh_backward(grad: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x <= low) | (x >= high), 0, grad)


@jit
def hardtanh_backward_zero_at_nan(grad: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where((x > low) & (x < high), grad, 0)


@jit
def leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, x * slope)


@jit
def leaky_relu_backward(x: tl.tensor, grad: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, grad, grad * slope)


@jit
def hardsigmoid(x: tl.tensor, sixth: tl.tensor) -> tl.tensor:
    return clamp(x + 3, 0.0, 6.0) * sixth


@jit
def hardsigmoid_backward(grad: tl.tensor, x: tl.tensor, sixth: tl.tensor) -> tl.tensor:
    return tl.where((x > -3) & (x < 3), grad * sixth, 0)


@jit
def hardswish(x: tl.tensor, sixth: tl.tensor) -> tl.tensor:
    return x * clamp(x + 3, 0.0, 6.0) * sixth


@jit
def hardswish_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0, tl.where(x < 3, grad * (divide(x, 3) + 0.5), grad))


@jit
def hardswish_backward_nan_at_nan(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, x, hardswish_backward(grad, x))
