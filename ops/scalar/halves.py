"""What changes in half precision: cheaper functions, and host scalars that are rounded first.

An accurate form of more than about 20 instructions would outlast the memory traffic. The relative error of those here
is under a tenth of fp16's last place. Where a difference would cancel, near zero, they take a Taylor series instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..core.dtypes import HALVES, convert
from ..core.language import jit, tl
from ..core.plan import Tensor
from . import libdevice
from .activations import rough_normal_tail, rough_sigmoid, sigmoid
from .rectifiers import log1p_exp


@jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@jit
def _expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.0078125, x * (1 + 0.5 * x), _exp(x) - 1)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.0078125, x, 1 - 2 / (1 + tl.exp2(x * 2.8853900817779268)))


@jit
def _erf(x: tl.tensor) -> tl.tensor:
    size = 1 - 2 * rough_normal_tail(tl.abs(x) * 1.4142135623730951)
    return tl.where(tl.abs(x) < 0.0078125, x * 1.1283791670955126, tl.where(x < 0, size * -1.0, size))


@jit
def _log1p_exp(x: tl.tensor) -> tl.tensor:
    """For x up to 0. A minimax fit to log1p(e) / e."""
    e = _exp(x)
    return e * (1 + e * (-0.499539468 + e * (0.326226026 + e * (-0.212404023 + e * (0.103592406 - e * 0.0247344393)))))


_CHEAPER = {
    libdevice.exp: _exp,
    libdevice.expm1: _expm1,
    libdevice.tanh: _tanh,
    libdevice.erf: _erf,
    sigmoid: rough_sigmoid,
    log1p_exp: _log1p_exp,
}


def cheapest(function: Any, result: torch.dtype) -> Any:
    """The form of `function` that is accurate enough for a result of that dtype."""
    return _CHEAPER.get(function, function) if result in HALVES else function


@jit
def _in_fp16(FUNCTION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return FUNCTION(convert(a, tl.float16).to(tl.float32), convert(b, tl.float16).to(tl.float32))


@jit
def _in_bf16(FUNCTION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return FUNCTION(convert(a, tl.bfloat16).to(tl.float32), convert(b, tl.bfloat16).to(tl.float32))


def rounding_scalars(function: Any, operands: Sequence[object], common: torch.dtype) -> tuple[Any, Any]:
    """The function and the inner one for a binary op that, unlike `add` or `mul`, rounds a host scalar to `common`."""
    if common in HALVES and not all([isinstance(operand, Tensor) for operand in operands]):
        return _in_fp16 if common == torch.float16 else _in_bf16, function
    return function, None
