"""The smooth activations: the logistic function s, and the forms that are x times a gate.

A form is a Triton function from (x, a, b) to its value and its derivative. The gate of SiLU and of quick-GELU is
s(a x). That of tanh-GELU is written as s(a x + b x^3), which is cheaper than 1 + tanh and cancels nothing for negative
x. GELU's own is the normal distribution function. The compiler drops whichever result is not used.
"""

from __future__ import annotations

from typing import Any

import torch

from ..core.dtypes import HALVES, divide
from ..core.language import jit, tl
from .libdevice import exp


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, x.dtype), 1 + exp(-x))


@jit
def sigmoid_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y) * y


@jit
def tanh_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y * y)


@jit
def _linear(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    gate = 1 / (1 + exp(-a * x))
    return x * gate, gate * (1 + a * x * (1 - gate))


@jit
def _cubic(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    gate = 1 / (1 + exp(-x * (a + b * (x * x))))
    return x * gate, gate + x * (gate * (1 - gate)) * (a + 3 * b * (x * x))


@jit
def _normal(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    gate = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    return x * gate, gate + x * (exp(-0.5 * x * x) * 0.3989422804014327)


@jit
def rough_normal_tail(t: tl.tensor) -> tl.tensor:
    """For half precision, where erf would outlast the memory traffic.

    A minimax fit to log2 of the tail. Its relative error is 3e-6 up to t = 3, and 6e-5 up to 5.
    """
    fit = -0.0536838759 + t * (0.0083357312 + t * (-0.00087592441 + t * (5.31387415e-05 + t * -1.32885849e-06)))
    return tl.exp2(-1 + t * (-1.15118609 + t * (-0.458676806 + t * fit)))


@jit
def _rough_normal(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    tail = rough_normal_tail(tl.abs(x))
    gate = tl.where(x > 0, 1 - tail, tail)
    return x * gate, gate + x * (tl.exp2(-0.7213475204444817 * x * x) * 0.3989422804014327)


@jit
def rough_sigmoid(x: tl.tensor, slope: tl.tensor = 1.0) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * (-1.4426950408889634 * slope)))


@jit
def _rough_linear(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    gate = rough_sigmoid(x, a)
    return x * gate, gate * (1 + a * x * (1 - gate))


FORMS = {"linear": _linear, "cubic": _cubic, "normal": _normal}
_ROUGH_FORMS = FORMS | {"linear": _rough_linear, "normal": _rough_normal}


def form_for(name: str, result: torch.dtype) -> Any:
    return (_ROUGH_FORMS if result in HALVES else FORMS)[name]


@jit
def activate(FORM: tl.constexpr, x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    value, _ = FORM(x, a, b)
    return value


@jit
def activate_backward(FORM: tl.constexpr, grad: tl.tensor, x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    _, derivative = FORM(x, a, b)
    return grad * derivative
