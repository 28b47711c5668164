"""The activations and backward passes that need more than a row of the table.

A backward's operands come in the order of PyTorch's kernel, since the first of them decides the result's strides.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..core.dtypes import compute_type, held_as, result_type
from ..core.plan import InRange, Number, Plan, Scalar, Tensor, real, require
from ..core.registry import register, register_with_in_place
from ..engines.pointwise import elementwise
from ..scalar import activations, piecewise, rectifiers
from .rules import guard_parameters

_SILU = "linear", 1.0, 0.0
_GELUS = {"none": ("normal", 0.0, 0.0), "tanh": ("cubic", 1.5957691216057308, 0.07135481627260025)}
_FP32_SIXTH = 0.1666666716337204


def _float_type(plan: Plan, *operands: Tensor) -> torch.dtype:
    """The dtype of the result, for an op that PyTorch has for floats only."""
    plan.device.require_dtypes(*[operand.dtype for operand in operands])
    common = result_type(*operands)
    require(common.is_floating_point and all([isinstance(one, Tensor) for one in operands]))
    return common


def _on_floats(plan: Plan, function: Any, operands: tuple[Tensor, ...], *scalars: Scalar) -> Tensor:
    common = _float_type(plan, *operands)
    guard_parameters(plan, scalars, compute_type(common))
    return elementwise(plan, function, operands, common, scalars)


def _gated(plan: Plan, form: tuple[str, float, float] | None, *operands: Tensor, in_place: bool = False) -> Tensor:
    """The operands are x, or for the backward the gradient and x."""
    common = _float_type(plan, *operands)
    require(form is not None)
    assert form
    function = activations.activate if len(operands) == 1 else activations.activate_backward
    name, a, b = form
    constants = real(a, compute_type(common)), real(b, compute_type(common))
    return elementwise(plan, function, operands, common, constants, in_place, inner=activations.form_for(name, common))


@register_with_in_place("gelu", "gelu", covers="Both forms")
def gelu(plan: Plan, x: Tensor, approximate: str, in_place: bool = False) -> Tensor:
    return _gated(plan, _GELUS.get(approximate), x, in_place=in_place)


@register("gelu_backward", "gelu", backward=True)
def gelu_backward(plan: Plan, grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return _gated(plan, _GELUS.get(approximate), grad, x)


@register("silu", "silu", covers="In place too")
def silu(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    return _gated(plan, _SILU, x, in_place=in_place)


register("silu_", "silu")(functools.partial(silu, in_place=True))


@register("silu_backward", "silu", backward=True)
def silu_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    return _gated(plan, _SILU, grad, x)


@register_with_in_place("relu", "relu", covers="Floats and integers. Of `threshold`, only the backward")
def relu(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    require(x.dtype != torch.bool)
    function = piecewise.relu_keeping_zeros if plan.device.type == "cpu" else piecewise.relu
    return elementwise(plan, function, (x,), x.dtype, in_place=in_place)


@register("threshold_backward", "relu", "threshold", backward=True, keyed=("threshold",))
def threshold_backward(plan: Plan, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    plan.device.require_dtypes(grad.dtype, x.dtype)
    common = result_type(x, grad)
    require(common != torch.bool and not isinstance(threshold, complex))
    limit = held_as(threshold, compute_type(common) if plan.device.type == "cpu" else common)
    return elementwise(plan, piecewise.threshold_backward, (x, grad), common, (limit,))


def _guard_sign(plan: Plan, slope: Scalar) -> None:
    """Under a negative slope the result has lost the input's sign, and PyTorch raises."""
    plan.ranges.append(InRange(slope.slot, 0, torch.finfo(torch.float64).max, finite=True))


@register("elu_backward", "elu", "selu", "celu", backward=True)
def elu_backward(
    plan: Plan, grad: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar, x_is_result: bool, x: Tensor
) -> Tensor:
    if x_is_result:
        _guard_sign(plan, alpha)
    function = rectifiers.elu_backward_from_result if x_is_result else rectifiers.elu_backward
    return _on_floats(plan, function, (grad, x), alpha, scale, input_scale)


@register("leaky_relu_backward", "leaky_relu", backward=True)
def leaky_relu_backward(plan: Plan, grad: Tensor, x: Tensor, slope: Scalar, x_is_result: bool) -> Tensor:
    if x_is_result:
        _guard_sign(plan, slope)
    return _on_floats(plan, piecewise.leaky_relu_backward, (x, grad), slope)


def _sixth(common: torch.dtype, exact: bool) -> tuple[Number]:
    """Even in fp64 PyTorch multiplies by fp32's 1/6, except in the CPU's forward kernels, which divide."""
    return (real(1 / 6 if exact else _FP32_SIXTH, compute_type(common)),)


@register_with_in_place("hardsigmoid", "hardsigmoid", covers="Floats")
def hardsigmoid(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    common = _float_type(plan, x)
    return elementwise(plan, piecewise.hardsigmoid, (x,), common, _sixth(common, plan.device.type == "cpu"), in_place)


@register("hardsigmoid_backward", "hardsigmoid", backward=True)
def hardsigmoid_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    common = _float_type(plan, grad, x)
    return elementwise(plan, piecewise.hardsigmoid_backward, (grad, x), common, _sixth(common, exact=False))


@register_with_in_place("hardswish", "hardswish", covers="Floats")
def hardswish(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    common = _float_type(plan, x)
    return elementwise(plan, piecewise.hardswish, (x,), common, _sixth(common, plan.device.type == "cpu"), in_place)
