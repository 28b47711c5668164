"""An activation that a model spells out, y = f(x), or the heart of a gated MLP, y = f(x) * up.

The backward pass computes f(x) again, so that it is never stored: d_x = g * up * f'(x) and d_up = g * f(x).
"""

from __future__ import annotations

import torch

from ..core.dtypes import compute_type, result_type
from ..core.example import Example
from ..core.language import jit, tl
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import copy_strides, result_strides
from ..engines.pointwise import map_elements
from ..scalar.activations import FORMS, activate, activate_backward, form_for


@jit
def _gate(FORM: tl.constexpr, x: tl.tensor, up: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return activate(FORM, x, a, b) * up


@jit
def _gate_backward(
    FORM: tl.constexpr, grad: tl.tensor, x: tl.tensor, up: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tl.tuple:
    value, derivative = FORM(x, a, b)
    return grad * up * derivative, grad * value


def _checked(plan: Plan, form: str, *tensors: Tensor | None) -> list[Tensor]:
    given = [tensor for tensor in tensors if tensor]
    plan.device.require_dtypes(*[tensor.dtype for tensor in given])
    require(form in FORMS and all([isinstance(one, Tensor) and one.dtype.is_floating_point for one in given]))
    require(len({tensor.shape for tensor in given}) == 1)
    return given


_EXAMPLE = Example(lambda x: dict(form="linear"))


@register(
    "fused_activation",
    "fused_activation",
    namespace="xpu_extension",
    covers="What [fused modules](fuse.md) call",
    example=_EXAMPLE,
)
def forward(plan: Plan, x: Tensor, up: Tensor | None, form: str, a: Scalar, b: Scalar, dtype: torch.dtype) -> Tensor:
    sources = _checked(plan, form, x, up)
    y, compute = plan.allocate(dtype, x.shape, result_strides(sources, x.shape)), compute_type(result_type(*sources))
    map_elements(plan, _gate if up else activate, y, [*sources, a, b], compute, form_for(form, dtype))
    return y


@register("fused_activation_backward", "fused_activation", backward=True, namespace="xpu_extension", example=_EXAMPLE)
def backward(
    plan: Plan, grad: Tensor, x: Tensor, up: Tensor | None, form: str, a: Scalar, b: Scalar
) -> tuple[Tensor, Tensor]:
    sources = _checked(plan, form, grad, x, up)
    gradients = [plan.allocate(source.dtype, x.shape, copy_strides(source)) for source in sources[1:]]
    function, common = _gate_backward if up else activate_backward, result_type(*sources[1:])
    map_elements(plan, function, gradients, [*sources, a, b], compute_type(common), form_for(form, common))
    return gradients[0], gradients[1] if up else plan.allocate(x.dtype, (0,))
