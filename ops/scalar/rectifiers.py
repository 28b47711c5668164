"""The smooth relatives of ReLU that are built on an exponential, which some take as their first argument."""

from __future__ import annotations

from ..core.language import jit, tl
from .libdevice import exp, log1p


@jit
def elu(EXPM1: tl.constexpr, x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x * scale, EXPM1(x * input_scale) * (alpha * scale))


@jit
def elu_backward(
    grad: tl.tensor, x: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    return tl.where(x <= 0, grad * input_scale * (alpha * scale) * exp(x * input_scale), grad * scale)


@jit
def elu_backward_from_result(
    grad: tl.tensor, y: tl.tensor, alpha: tl.tensor, scale: tl.tensor, input_scale: tl.tensor
) -> tl.tensor:
    return tl.where(y <= 0, grad * input_scale * (y + alpha * scale), grad * scale)


@jit
def log1p_exp(x: tl.tensor) -> tl.tensor:
    return log1p(exp(x))


@jit
def softplus(LOG1P_EXP: tl.constexpr, x: tl.tensor, beta: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    y = x * beta
    excess = LOG1P_EXP(-tl.abs(y)) * (1 / beta)
    return tl.where(y > threshold, x, tl.where(y > 0, x, 0) + excess)


@jit
def softplus_backward(
    EXP: tl.constexpr, grad: tl.tensor, x: tl.tensor, beta: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    y = x * beta
    return tl.where(y > threshold, grad, grad / (1 + EXP(-y)))


@jit
def mish(EXP: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). Past 20 that is 1 even in fp64."""
    e = EXP(tl.minimum(x, 20.0))
    n = e * (e + 2)
    return x * (n / (n + 2))


@jit
def mish_backward(EXP: tl.constexpr, grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The derivative of n / (n + 2) is 4 (n - e) / (n + 2)^2."""
    e = EXP(tl.minimum(x, 20.0))
    n = e * (e + 2)
    inverse = 1 / (n + 2)
    ratio = tl.where(n > 2, 1 - 2 * inverse, n * inverse)
    return grad * (ratio + x * tl.where(x > 20, 0, 4 * inverse * (inverse * (n - e))))
