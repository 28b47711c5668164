"""`fused_activation` and its backward: act(x), or act(x) * up. The kernels are in ops/elementwise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import widened
from .._launchers.gradients import Gradient
from .define import define


class Form(NamedTuple):
    """A name and the constants from ops/scalar/activations.py."""

    name: str
    a: float = 0.0
    b: float = 0.0


def _gate(x: Tensor, form: str, a: float, b: float) -> Tensor:
    if form == "normal":
        return 0.5 * torch.erfc(x * -math.sqrt(0.5))
    return torch.sigmoid(x * (a + b * x * x if form == "cubic" else a))


def _decomposed_forward(x: Tensor, up: Tensor | None, form: str, a: float, b: float, dtype: torch.dtype) -> Tensor:
    x = x.to(widened(x.dtype))
    y = x * _gate(x, form, a, b)
    return (y if up is None else y * up).to(dtype)


def _decomposed_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, form: str, a: float, b: float
) -> tuple[Tensor, ...]:
    wide = x.to(widened(x.dtype))
    gate = _gate(wide, form, a, b)
    if form == "normal":
        derivative = torch.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
    else:
        derivative = gate * (1 - gate) * (a + 3 * b * wide * wide if form == "cubic" else a)
    d_x = (gate + wide * derivative) * grad
    if up is None:
        return d_x.to(x.dtype), x.new_empty(0)
    return (d_x * up).to(x.dtype), (wide * gate * grad).to(up.dtype)


_backward = define(
    "fused_activation_backward(Tensor grad, Tensor x, Tensor? up, str form, float a, float b) -> (Tensor, Tensor)",
    _decomposed_backward,
)
_forward = define(
    "fused_activation(Tensor x, Tensor? up, str form, float a, float b, ScalarType dtype) -> Tensor",
    _decomposed_forward,
    gradient=Gradient(lambda needed, inputs, results: tuple(inputs[:5]), _decomposed_backward, _backward.overload),
)


def activation(x: Tensor, up: Tensor | None, form: Form, dtype: torch.dtype) -> Tensor:
    return _forward.eager(x, up, *form, dtype)
