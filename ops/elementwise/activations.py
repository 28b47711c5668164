"""GELU, SiLU and the backward of ReLU, on the pointwise engine."""

from __future__ import annotations

import functools

import torch

from ..core.dtypes import compute_type, held_as, result_type
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, real, require
from ..core.registry import register
from ..engines.pointwise import elementwise
from ..scalar.activations import activate, activate_backward, form_for

_SILU = "linear", 1.0, 0.0
_GELUS = {"none": ("normal", 0.0, 0.0), "tanh": ("cubic", 1.5957691216057308, 0.07135481627260025)}


@jit
def _threshold_backward(x: tl.tensor, grad: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x <= threshold, 0, grad)


def _activation(plan: Plan, form: tuple[str, float, float] | None, *operands: Tensor, in_place: bool = False) -> Tensor:
    """The operands are x, or for the backward the gradient and x."""
    plan.device.require_dtypes(*[operand.dtype for operand in operands])
    common = result_type(*operands)
    require(form is not None and common.is_floating_point and all([isinstance(one, Tensor) for one in operands]))
    assert form
    function = activate if len(operands) == 1 else activate_backward
    name, a, b = form
    constants = real(a, compute_type(common)), real(b, compute_type(common))
    return elementwise(plan, function, operands, common, constants, in_place, inner=form_for(name, common))


@register("gelu", "gelu", covers="Both forms")
def gelu(plan: Plan, x: Tensor, approximate: str) -> Tensor:
    return _activation(plan, _GELUS.get(approximate), x)


@register("gelu_backward", "gelu", backward=True)
def gelu_backward(plan: Plan, grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return _activation(plan, _GELUS.get(approximate), grad, x)


@register("silu", "silu", covers="In place too")
def silu(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    return _activation(plan, _SILU, x, in_place=in_place)


register("silu_", "silu")(functools.partial(silu, in_place=True))


@register("silu_backward", "silu", backward=True)
def silu_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    return _activation(plan, _SILU, grad, x)


@register(
    "threshold_backward",
    "relu",
    "threshold",
    backward=True,
    keyed=("threshold",),
    covers="Only the backward, where layouts mix",
)
def threshold_backward(plan: Plan, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    plan.device.require_dtypes(grad.dtype, x.dtype)
    common = result_type(x, grad)
    require(common != torch.bool and not isinstance(threshold, complex))
    limit = held_as(threshold, compute_type(common) if plan.device.type == "cpu" else common)
    return elementwise(plan, _threshold_backward, (x, grad), common, (limit,))
