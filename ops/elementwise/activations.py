"""The activations and their backward passes, on the pointwise engine.

A backward's operands come in the order of PyTorch's kernel, since the first of them decides the result's strides.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..core.dtypes import compute_type, guard_fits, held_as, result_type
from ..core.overlap import write_in_place
from ..core.plan import InRange, Number, Plan, Scalar, Tensor, real, require
from ..core.registry import register, register_with_in_place
from ..core.strides import copy_strides
from ..engines.pointwise import elementwise, map_elements
from ..scalar import activations, piecewise

_SILU = "linear", 1.0, 0.0
_GELUS = {"none": ("normal", 0.0, 0.0), "tanh": ("cubic", 1.5957691216057308, 0.07135481627260025)}
_FP32_SIXTH = 0.1666666716337204


def _float_type(plan: Plan, *operands: Tensor) -> torch.dtype:
    """The dtype of the result, for an op that PyTorch has for floats only."""
    plan.device.require_dtypes(*[operand.dtype for operand in operands])
    common = result_type(*operands)
    require(common.is_floating_point and all([isinstance(one, Tensor) for one in operands]))
    return common


def _on_floats(
    plan: Plan, function: Any, operands: tuple[Tensor, ...], *scalars: Scalar, in_place: bool = False
) -> Tensor:
    common = _float_type(plan, *operands)
    _check_scalars(plan, scalars, compute_type(common))
    return elementwise(plan, function, operands, common, scalars, in_place)


def _check_scalars(plan: Plan, scalars: tuple[Scalar, ...], held_in: torch.dtype) -> None:
    for scalar in scalars:
        plan.device.require_dtypes(scalar.dtype)
        guard_fits(plan, scalar, held_in)


def _gated(plan: Plan, form: tuple[str, float, float] | None, *operands: Tensor, in_place: bool = False) -> Tensor:
    """The operands are x, or for the backward the gradient and x."""
    common = _float_type(plan, *operands)
    require(form is not None)
    assert form
    function = activations.activate if len(operands) == 1 else activations.activate_backward
    name, a, b = form
    constants = real(a, compute_type(common)), real(b, compute_type(common))
    return elementwise(plan, function, operands, common, constants, in_place, inner=activations.form_for(name, common))


@register("gelu", "gelu", covers="Both forms")
def gelu(plan: Plan, x: Tensor, approximate: str) -> Tensor:
    return _gated(plan, _GELUS.get(approximate), x)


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


@register_with_in_place("sigmoid", "sigmoid", covers="Floats, and integers with a float result")
def sigmoid(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    common = x.dtype if x.dtype.is_floating_point else torch.get_default_dtype()
    return elementwise(plan, activations.sigmoid, (x,), common, in_place=in_place)


@register("sigmoid_backward", "sigmoid", backward=True)
def sigmoid_backward(plan: Plan, grad: Tensor, y: Tensor) -> Tensor:
    return _on_floats(plan, activations.sigmoid_backward, (grad, y))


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


@register_with_in_place("hardtanh", "hardtanh", "relu6", covers="Any limits; floats and integers")
def hardtanh(plan: Plan, x: Tensor, low: Scalar, high: Scalar, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    require(x.dtype != torch.bool)
    on_cpu = plan.device.type == "cpu"
    _check_scalars(plan, (low, high), x.dtype if on_cpu else compute_type(x.dtype))
    if x.dtype == torch.uint8:
        plan.ranges += [InRange(limit.slot, 0, 255) for limit in (low, high)]  # other ops wrap a negative scalar
    if in_place:
        write_in_place(plan, x, ())
    out = x if in_place else plan.allocate(x.dtype, x.shape, copy_strides(x))
    map_elements(plan, piecewise.clamp_keeping_zeros if on_cpu else piecewise.clamp, out, [x, low, high], x.dtype)
    return out


@register("hardtanh_backward", "hardtanh", "relu6", backward=True)
def hardtanh_backward(plan: Plan, grad: Tensor, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    return _on_floats(plan, piecewise.hardtanh_backward, (grad, x), low, high)


@register_with_in_place("leaky_relu", "leaky_relu", covers="Any slope")
def leaky_relu(plan: Plan, x: Tensor, slope: Scalar, in_place: bool = False) -> Tensor:
    return _on_floats(plan, piecewise.leaky_relu, (x,), slope, in_place=in_place)


@register("leaky_relu_backward", "leaky_relu", backward=True)
def leaky_relu_backward(plan: Plan, grad: Tensor, x: Tensor, slope: Scalar, x_is_result: bool) -> Tensor:
    if x_is_result:  # under a negative slope the result has lost the input's sign, and PyTorch raises
        plan.ranges.append(InRange(slope.slot, 0, torch.finfo(torch.float64).max, finite=True))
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


@register("hardswish_backward", "hardswish", backward=True)
def hardswish_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    return _on_floats(plan, piecewise.hardswish_backward, (grad, x))
