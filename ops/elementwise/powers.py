"""`pow`, on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import held_as, result_type
from ..core.overlap import write_in_place
from ..core.plan import Decline, Plan, Scalar, Tensor, integer, number_dtype, require
from ..core.registry import register, register_with_in_place
from ..core.strides import result_strides
from ..engines.pointwise import elementwise, identity, map_elements, promoted
from ..scalar import powers
from ..scalar.halves import rounding_scalars
from ..scalar.libdevice import power

_SHORTER = {
    1: identity,
    2: powers.square,
    3: powers.cube,
    0.5: powers.root,
    -0.5: powers.inverse_root,
    -1: powers.inverse,
    -2: powers.inverse_square,
}


@register_with_in_place(
    "pow.Tensor_Scalar", "pow", keyed=("exponent",), covers="A scalar exponent. With a float result, a tensor too"
)
def pow_scalar(plan: Plan, x: Tensor, exponent: float, in_place: bool = False) -> Tensor:
    number = Scalar(-1, number_dtype(exponent), wrapped=True)
    plan.device.require_dtypes(x.dtype, number.dtype)
    common = result_type(x, number)
    require(common.is_floating_point or exponent >= 0)
    if in_place:
        require(common == x.dtype)
        write_in_place(plan, x)
    out = x if in_place else plan.allocate(common, x.shape, result_strides([promoted(x, common)], x.shape))
    if exponent == 0:
        map_elements(plan, identity, out, [integer(1)], common)
    elif exponent in _SHORTER:
        map_elements(plan, _SHORTER[exponent], out, [x], common)
    else:
        function = power if common.is_floating_point else powers.integer_power
        map_elements(plan, function, out, [x, held_as(exponent, common)], common)
    return out


def _common_type(plan: Plan, base: Tensor | Scalar, exponent: Tensor | Scalar) -> torch.dtype:
    plan.device.require_dtypes(base.dtype, exponent.dtype)
    common = result_type(base, exponent)
    # PyTorch looks at these exponents' values, to stop multiplying early or to take a square or a root.
    if not common.is_floating_point or isinstance(exponent, Scalar):
        raise Decline("native is faster")
    return common


@register_with_in_place("pow.Tensor_Tensor", "pow")
def pow_tensor(plan: Plan, base: Tensor | Scalar, exponent: Tensor | Scalar, in_place: bool = False) -> Tensor:
    common = _common_type(plan, base, exponent)
    function, inner = rounding_scalars(power, (base, exponent), common)
    return elementwise(plan, function, (base, exponent), common, in_place=in_place, inner=inner)


@register("pow.Scalar", "pow")
def pow_of_scalar(plan: Plan, base: Scalar, exponent: Tensor) -> Tensor:
    common = _common_type(plan, base, exponent)
    function, inner = rounding_scalars(power, (base, exponent), common)
    out = plan.allocate(common, exponent.shape)
    map_elements(plan, function, out, [base, exponent], common, inner)
    return out
