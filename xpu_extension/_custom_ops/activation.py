"""`fused_activation` and its backward: their forms in ATen ops, and autograd. See ops/fused_activation.py."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import widened
from .._compat.torch_api import hide_from_dynamo, needs_composed_backward
from .define import define


class Form(NamedTuple):
    """A name and the constants from ops/activation_forms.py."""

    name: str
    a: float = 0.0
    b: float = 0.0


def _gate(x: Tensor, form: str, a: float, b: float) -> Tensor:
    if form == "normal":
        return 0.5 * torch.erfc(x * -math.sqrt(0.5))
    return torch.sigmoid(x * (a + b * x * x if form == "cubic" else a))


def _composed_forward(x: Tensor, up: Tensor | None, form: str, a: float, b: float, dtype: torch.dtype) -> Tensor:
    x = x.to(widened(x.dtype))
    y = x * _gate(x, form, a, b)
    return (y if up is None else y * up).to(dtype)


def _composed_backward(grad: Tensor, x: Tensor, up: Tensor | None, form: str, a: float, b: float) -> tuple[Tensor, ...]:
    wide = x.to(widened(x.dtype))
    gate = _gate(wide, form, a, b)
    if form == "normal":
        rise = torch.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
    else:
        rise = gate * (1 - gate) * (a + 3 * b * wide * wide if form == "cubic" else a)
    d_x = (gate + wide * rise) * grad
    if up is None:
        return d_x.to(x.dtype), x.new_empty(0)
    return (d_x * up).to(x.dtype), (wide * gate * grad).to(up.dtype)


_forward = define(
    "fused_activation(Tensor x, Tensor? up, str form, float a, float b, ScalarType dtype) -> Tensor",
    _composed_forward,
    _composed_forward,
)
_backward = define(
    "fused_activation_backward(Tensor grad, Tensor x, Tensor? up, str form, float a, float b) -> (Tensor, Tensor)",
    _composed_backward,
    _composed_backward,
)


class FusedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, form: Form, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, up)
        ctx.form = form
        return _forward(x, up, *form, dtype)

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up = ctx.saved_tensors
        d_x, d_up = (_composed_backward if needs_composed_backward(grad) else _backward)(grad, x, up, *ctx.form)
        return d_x, None if up is None else d_up, None, None


def activation(x: Tensor, up: Tensor | None, form: Form, dtype: torch.dtype) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (up is not None and up.requires_grad)):
        return FusedActivation.apply(x, up, form, dtype)
    return _forward(x, up, *form, dtype)
