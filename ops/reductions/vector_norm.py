"""`linalg.vector_norm`, which `torch.norm` and `F.normalize` call: sum(|x| ** p) ** (1 / p), and its limits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.dtypes import compute_type, promote
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, real, require
from ..core.registry import register
from ..engines.combiners import MAXIMUM, SUM, replace_masked, total_of
from ..engines.reduction import Reduction, axes_of, chain_for, reduce
from ..scalar.libdevice import power
from ..scalar.powers import root
from .extrema import reversed_back


@jit
def _magnitude(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return tl.abs(values[0])


@jit
def _reversed_magnitude(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return tl.abs(values[0]) * -1


@jit
def _nonzero(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return (values[0] != 0).to(values[0].dtype)


@jit
def _square(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return values[0] * values[0]


@jit
def _square_root(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return (root(state[0]),)


@jit
def _power(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return power(tl.abs(values[0]), parameters[0])


@jit
def _general_root(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return (power(state[0], parameters[1]),)


@jit
def _add_unmasked(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    """A negative power of zero is infinite."""
    return (state[0] + total_of(replace_masked(terms, masks, 0)),)


_GENERAL = SUM._replace(add=_add_unmasked, term=_power, finish=_general_root)
_ORDERS = {
    0: SUM._replace(term=_nonzero),
    1: SUM._replace(term=_magnitude),
    2: SUM._replace(term=_square, finish=_square_root),
    math.inf: MAXIMUM._replace(term=_magnitude),
    -math.inf: MAXIMUM._replace(term=_reversed_magnitude, finish=reversed_back),
}


@register(
    "linalg_vector_norm",
    "vector_norm",
    "linalg_vector_norm",
    covers="Any order, set of dimensions and `dtype`",
    keyed=("ord",),
)
def vector_norm(
    plan: Plan, x: Tensor, order: float, dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    dtype = dtype or x.dtype
    plan.device.require_dtypes(x.dtype, dtype)
    require(x.dtype.is_floating_point and promote(x.dtype, dtype) == dtype and not isinstance(order, complex))
    axes, compute = axes_of(x, dims, keepdim), compute_type(dtype)
    if axes.length == 1 and order != 0:
        order = 1  # as in PyTorch, no power of a single element can overflow
    combiner = _ORDERS.get(order, _GENERAL)
    parameters = (real(order, compute), real(1 / order, compute)) if combiner is _GENERAL else None
    reduction = Reduction(combiner, dtype, (compute,), 0 if math.isinf(order) else chain_for(dtype), parameters)
    return reduce(plan, reduction, x, axes, dtype)[0]
