"""GELU, SiLU and the backward of ReLU, on the pointwise engine.

With s the logistic function, silu(x) = x s(x). The tanh form of GELU is written as x s(2u), where
u = sqrt(2 / pi) (x + 0.044715 x^3): that is cheaper than 1 + tanh(u), and cancels nothing for negative x.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .dtypes import HALVES, compute_type, held_as, result_type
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
def _rough_cdf(x: tl.tensor) -> tl.tensor:
    """For half precision, where erf would outlast the memory traffic.

    A minimax fit to log2 of the tail. Its relative error is 3e-6 up to |x| = 3, and 6e-5 up to 5.
    """
    t = tl.abs(x)
    fit = -0.0536838759 + t * (0.0083357312 + t * (-0.00087592441 + t * (5.31387415e-05 + t * -1.32885849e-06)))
    tail = tl.exp2(-1 + t * (-1.15118609 + t * (-0.458676806 + t * fit)))
    return tl.where(x > 0, 1 - tail, tail)


@jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@jit
def _half_gelu(x: tl.tensor) -> tl.tensor:
    return x * _rough_cdf(x)


@jit
def _gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_normal_cdf(x) + x * (exp(-0.5 * x * x) * 0.3989422804014327))


@jit
def _half_gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_rough_cdf(x) + x * (tl.exp2(-0.7213475204444817 * x * x) * 0.3989422804014327))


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


def _gelu_functions(approximate: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Forward and backward."""
    require(approximate in ("none", "tanh"))
    if approximate == "tanh":
        return _tanh_gelu, _tanh_gelu_backward
    return (_half_gelu, _half_gelu_backward) if dtype in HALVES else (_gelu, _gelu_backward)


@register("gelu", "gelu")
def gelu(plan: Plan, x: Tensor, approximate: str) -> Tensor:
    common = _floating(plan, x)
    return elementwise(plan, _gelu_functions(approximate, common)[0], (x,), common)


@register("gelu_backward", "gelu", backward=True)
def gelu_backward(plan: Plan, grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    common = _floating(plan, grad, x)
    return elementwise(plan, _gelu_functions(approximate, common)[1], (grad, x), common)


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
