"""The pointwise ops that are a scalar function and a rule. Each has its in-place form, unless it says otherwise."""

from __future__ import annotations

import torch

from ..core.plan import Scalar, Tensor
from ..scalar import activations, arithmetic, libdevice, logic, piecewise, powers, rectifiers, rounding
from .rules import ANY, FLOATS, NUMBERS, Rule, on_device, serve


def _alike(a: Tensor | Scalar, b: Tensor | Scalar) -> bool:
    return a.dtype == b.dtype and on_device(a, b)


def _valid_lerp(start: Tensor | Scalar, end: Tensor | Scalar, weight: Tensor | Scalar | None = None) -> bool:
    promotes = weight is None or not weight.shape or weight.dtype == start.dtype
    return promotes and _alike(start, end) and start.dtype.is_floating_point


def _valid_addcdiv(x: Tensor | Scalar, a: Tensor | Scalar, b: Tensor | Scalar) -> bool:
    return on_device(x, a, b) and (a.dtype.is_floating_point or b.dtype.is_floating_point)


FLOAT = Rule(FLOATS, "Floats")
NUMBER = Rule(NUMBERS, "Floats and integers")
REAL = Rule(ANY, "Floats, integers and bool")
TO_FLOAT = Rule(FLOATS, "Floats, and integers with a float result", to_float=True)
PREDICATE = REAL._replace(to_bool=True)
BINARY = Rule(ANY, "Broadcasting, type promotion, Python and 0-d CPU scalars", binary=True)
COMPARISON = BINARY._replace(to_bool=True)
BITS = Rule(ANY - FLOATS, "Integers and bool")
BINARY_BITS = BITS._replace(binary=True)
SHIFT = Rule(NUMBERS - FLOATS, "Integers", binary=True)

serve("eq.Tensor eq.Scalar", logic.equal, COMPARISON)
serve("ne.Tensor ne.Scalar", logic.not_equal, COMPARISON)
serve("lt.Tensor lt.Scalar", logic.less, COMPARISON)
serve("le.Tensor le.Scalar", logic.less_or_equal, COMPARISON)
serve("gt.Tensor gt.Scalar", logic.greater, COMPARISON)
serve("ge.Tensor ge.Scalar", logic.greater_or_equal, COMPARISON)
serve("isnan", logic.is_nan, PREDICATE, in_place=False)
serve("isposinf", logic.is_positive_infinity, PREDICATE, in_place=False)
serve("isneginf", logic.is_negative_infinity, PREDICATE, in_place=False)

serve("logical_and", logic.logical_and, COMPARISON)
serve("logical_or", logic.logical_or, COMPARISON)
serve("logical_xor", logic.logical_xor, COMPARISON)
serve("logical_not", logic.logical_not, PREDICATE)

# PyTorch turns the overloads of these that take a number into the ones that take a tensor, as it does for `remainder`.
serve("bitwise_and.Tensor", logic.bitwise_and, BINARY_BITS)
serve("bitwise_or.Tensor", logic.bitwise_or, BINARY_BITS)
serve("bitwise_xor.Tensor", logic.bitwise_xor, BINARY_BITS)
serve("bitwise_left_shift.Tensor", logic.shift_left, SHIFT)
serve("bitwise_right_shift.Tensor", logic.shift_right, SHIFT)

serve("bitwise_not", logic.bitwise_not, BITS, on_bool=logic.logical_not)
serve("__lshift__.Tensor __lshift__.Scalar", logic.shift_left, SHIFT, "bitwise_left_shift")
serve("__rshift__.Tensor __rshift__.Scalar", logic.shift_right, SHIFT, "bitwise_right_shift")

serve("neg", arithmetic.negate, NUMBER)
serve("abs", arithmetic.absolute, NUMBER)
serve("sign sgn", arithmetic.sign, REAL)
serve("maximum", piecewise.maximum, BINARY, in_place=False)
serve("minimum", piecewise.minimum, BINARY, in_place=False)
serve("lerp.Scalar lerp.Tensor", arithmetic.lerp, FLOAT._replace(valid=_valid_lerp))
serve("addcmul", arithmetic.addcmul, NUMBER._replace(valid=lambda x, a, b: on_device(x, a)))
serve("addcdiv", arithmetic.addcdiv, FLOAT._replace(valid=_valid_addcdiv))

serve("floor", rounding.floor, NUMBER)
serve("ceil", rounding.ceil, NUMBER)
serve("round", rounding.nearest, NUMBER)
serve("trunc", rounding.trunc, NUMBER)
serve("remainder.Tensor", rounding.remainder, BINARY._replace(takes=NUMBERS))

serve("sqrt", powers.root, TO_FLOAT)
serve("rsqrt", powers.inverse_root, TO_FLOAT)
serve("reciprocal", powers.inverse, TO_FLOAT)
serve("exp", libdevice.exp, TO_FLOAT)
serve("exp2", libdevice.exp2, TO_FLOAT)
serve("expm1", libdevice.expm1, TO_FLOAT)
serve("log", libdevice.log, TO_FLOAT)
serve("log2", libdevice.log2, TO_FLOAT)
serve("log1p", libdevice.log1p, TO_FLOAT)
serve("erf", libdevice.erf, TO_FLOAT)
serve("sin", libdevice.sin, TO_FLOAT)
serve("cos", libdevice.cos, TO_FLOAT)

serve("sigmoid", activations.sigmoid, TO_FLOAT)
serve("sigmoid_backward", activations.sigmoid_backward, FLOAT)
serve("tanh", libdevice.tanh, TO_FLOAT)
serve("tanh_backward", activations.tanh_backward, FLOAT)
serve("softplus", rectifiers.softplus, FLOAT, inner=rectifiers.log1p_exp, in_place=False)
serve("softplus_backward", rectifiers.softplus_backward, FLOAT, inner=libdevice.exp)
serve("mish", rectifiers.mish, FLOAT, inner=libdevice.exp)
serve("mish_backward", rectifiers.mish_backward, FLOAT._replace(valid=_alike), inner=libdevice.exp)
serve("elu", rectifiers.elu, FLOAT, "elu", "selu", "celu", inner=libdevice.expm1)
serve("leaky_relu", piecewise.leaky_relu, FLOAT._replace(covers="Any slope"))

# At NaN, CUDA passes the gradient on. Before torch 2.16 the CPU's result depends on the element's position.
_CPU_STOPS_AT_NAN = torch.__version__ >= "2.16.0.dev0"
_hardtanh_on_cpu = piecewise.hardtanh_backward_zero_at_nan if _CPU_STOPS_AT_NAN else None
_hardswish_on_cpu = piecewise.hardswish_backward_nan_at_nan if _CPU_STOPS_AT_NAN else None
serve("hardtanh_backward", piecewise.hardtanh_backward, FLOAT, "hardtanh", "relu6", on_cpu=_hardtanh_on_cpu)
serve("hardswish_backward", piecewise.hardswish_backward, FLOAT, on_cpu=_hardswish_on_cpu)
