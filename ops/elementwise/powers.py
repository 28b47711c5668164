"""`pow` with a scalar exponent, and `rsqrt`, on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import divide, held_as, result_type
from ..core.language import jit, tl
from ..core.plan import Plan, Scalar, Tensor, integer, number_dtype, require
from ..core.registry import register
from ..core.strides import result_strides
from ..engines.pointwise import elementwise, identity, map_elements, promoted
from ..scalar.libdevice import power


@jit
def _square(x: tl.tensor) -> tl.tensor:
    return x * x


@jit
def _cube(x: tl.tensor) -> tl.tensor:
    return x * x * x


@jit
def _root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype.is_fp64() else tl.sqrt_rn(x)


@jit
def _inverse_root(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@jit
def _inverse(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, x.dtype), x)


@jit
def _inverse_square(x: tl.tensor) -> tl.tensor:
    return _inverse(x * x)


@jit
def _integer_power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = x * 0 + 1
    while exponent > 0:
        if exponent % 2 == 1:
            result *= x
        x *= x
        exponent //= 2
    return result


_SHORTER = {1: identity, 2: _square, 3: _cube, 0.5: _root, -0.5: _inverse_root, -1: _inverse, -2: _inverse_square}


@register("pow.Tensor_Scalar", "pow", keyed=("exponent",), covers="A scalar exponent")
def pow_scalar(plan: Plan, x: Tensor, exponent: float) -> Tensor:
    number = Scalar(-1, number_dtype(exponent), wrapped=True)
    plan.device.require_dtypes(x.dtype, number.dtype)
    common = result_type(x, number)
    require(common.is_floating_point or exponent >= 0)
    out = plan.allocate(common, x.shape, result_strides([promoted(x, common)], x.shape))
    if exponent == 0:
        map_elements(plan, identity, out, [integer(1)], common)
    elif exponent in _SHORTER:
        map_elements(plan, _SHORTER[exponent], out, [x], common)
    else:
        function = power if common.is_floating_point else _integer_power
        map_elements(plan, function, out, [x, held_as(exponent, common)], common)
    return out


@register("rsqrt", "rsqrt", covers="Floats, and integers with a float result")
def rsqrt(plan: Plan, x: Tensor) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    return elementwise(plan, _inverse_root, (x,), x.dtype if x.dtype.is_floating_point else torch.get_default_dtype())
