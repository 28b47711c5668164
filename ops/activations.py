"""GELU, SiLU and the backward of ReLU, on the pointwise engine.

With s the logistic function, silu(x) = x s(x). The tanh form of GELU is written as x s(2u), where
u = sqrt(2 / pi) (x + 0.044715 x^3): that is cheaper than 1 + tanh(u), and cancels nothing for negative x.
"""

from __future__ import annotations

import functools

import torch

from .dtypes import compute_type, held_as, result_type
from .elementary import exp
from .language import jit, tl
from .plan import Plan, Scalar, Tensor, require
from .pointwise import elementwise
from .registry import register


@jit
def _logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + exp(-x))


@jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1 + tl.erf(x * 0.7071067811865476))


@jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@jit
def _gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_normal_cdf(x) + x * (exp(-0.5 * x * x) * 0.3989422804014327))


@jit
def _tanh_gate(x: tl.tensor) -> tl.tensor:
    return _logistic(x * (1.5957691216057308 + 0.07135481627260025 * (x * x)))


@jit
def _tanh_gelu(x: tl.tensor) -> tl.tensor:
    return x * _tanh_gate(x)


@jit
def _tanh_gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = _tanh_gate(x)
    return grad * (gate + x * (gate * (1 - gate)) * (1.5957691216057308 + 0.21406444881780073 * (x * x)))


@jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + exp(-x))


@jit
def _silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = _logistic(x)
    return grad * gate * (1 + x * (1 - gate))


@jit
def _threshold_backward(x: tl.tensor, grad: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.where(x <= threshold, 0, grad)


def _floating(plan: Plan, *operands: Tensor | Scalar) -> torch.dtype:
    plan.device.require_dtypes(*[operand.dtype for operand in operands])
    common = result_type(*operands)
    require(common.is_floating_point and all([isinstance(operand, Tensor) for operand in operands]))
    return common


@register("gelu", "gelu")
def gelu(plan: Plan, x: Tensor, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"))
    return elementwise(plan, _tanh_gelu if approximate == "tanh" else _gelu, (x,), _floating(plan, x))


@register("gelu_backward", "gelu", backward=True)
def gelu_backward(plan: Plan, grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"))
    function = _tanh_gelu_backward if approximate == "tanh" else _gelu_backward
    return elementwise(plan, function, (grad, x), _floating(plan, grad, x))


@register("silu", "silu")
def silu(plan: Plan, x: Tensor, in_place: bool = False) -> Tensor:
    return elementwise(plan, _silu, (x,), _floating(plan, x), in_place=in_place)


register("silu_", "silu")(functools.partial(silu, in_place=True))


@register("silu_backward", "silu", backward=True)
def silu_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    return elementwise(plan, _silu_backward, (grad, x), _floating(plan, grad, x))


@register("threshold_backward", "relu", "threshold", backward=True, keyed=("threshold",))
def threshold_backward(plan: Plan, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    plan.device.require_dtypes(grad.dtype, x.dtype)
    common = result_type(x, grad)
    require(common != torch.bool and not isinstance(threshold, complex))
    limit = held_as(threshold, compute_type(common) if plan.device.type == "cpu" else common)
    return elementwise(plan, _threshold_backward, (x, grad), common, (limit,))
