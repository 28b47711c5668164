"""Maxima and minima, their positions, and `any` and `all`, which are those of truth values.

A minimum is the maximum in the reversed order. NaN wins in both, and the first of equal elements gives the position.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..core.addressing import index_type
from ..core.dtypes import compute_type
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, require
from ..core.registry import register
from ..engines.combiners import MAXIMUM, Combiner, lowest
from ..engines.reduction import Reduction, axes_of, reduce


@jit
def _reverse(x: tl.tensor) -> tl.tensor:
    """Its own inverse. Triton's `-x` would lose the sign of a zero, and overflow on the lowest integer."""
    return x * -1 if x.dtype.is_floating() else ~x


@jit
def _reversed_term(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return _reverse(values[0])


@jit
def reversed_back(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return (_reverse(state[0]),)


@jit
def _start_best(SHAPE: tl.tuple, TYPES: tl.tuple) -> tl.tuple:
    """Where nothing beats the lowest value, every element has it, and the first is at 0."""
    return lowest(SHAPE, TYPES[0]), tl.zeros(SHAPE, TYPES[1])


@jit
def _add_best(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    """A lane meets its elements in order, so a tie changes nothing."""
    best, position = state
    for i in tl.static_range(len(terms)):
        beats = masks[i] & (best == best) & ~(terms[i] <= best)
        best, position = tl.where(beats, terms[i], best), tl.where(beats, positions[i], position)
    return best, position


@jit
def _merge_best(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    best, position = state
    sign = lowest((), position.dtype)
    # The least rank wins: that of a NaN has the sign bit, and that of a smaller element is the largest there is.
    rank = tl.where(best == tl.max(best, AXIS, keep_dims=True), position, ~sign)
    rank = tl.where(best != best, position | sign, rank)
    winner = tl.min(rank, AXIS, keep_dims=True)
    # Of two zeros, the winner's has to be the one.
    best = tl.max(tl.where(rank == winner, best, lowest((), best.dtype)), AXIS, keep_dims=True)
    if best.dtype.is_floating():
        best = tl.where(winner < 0, float("nan"), best)
    return best, winner & ~sign


@jit
def _position(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return (state[1],)


@jit
def _least_and_position(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return _reverse(state[0]), state[1]


_MINIMUM = MAXIMUM._replace(term=_reversed_term, finish=reversed_back)
_FIRST_MAXIMUM = Combiner(_start_best, _add_best, _merge_best)
_FIRST_MINIMUM = _FIRST_MAXIMUM._replace(term=_reversed_term, finish=_least_and_position)


def _compared_as(dtype: torch.dtype) -> torch.dtype:
    return compute_type(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32


def extreme(combiner: Combiner, plan: Plan, x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    reduction = Reduction(combiner, x.dtype, (_compared_as(x.dtype),))
    return reduce(plan, reduction, x, axes_of(x, dims, keepdim), x.dtype)[0]


def _locate(
    combiner: Combiner, plan: Plan, x: Tensor, dim: int | None, keepdim: bool, *dtypes: torch.dtype
) -> tuple[Tensor, ...]:
    plan.device.require_dtypes(x.dtype, torch.int64)
    reduction = Reduction(combiner, x.dtype, (_compared_as(x.dtype), index_type(x)), positional=True)
    return reduce(plan, reduction, x, axes_of(x, None if dim is None else [dim], keepdim), *dtypes)


def extreme_and_position(combiner: Combiner, plan: Plan, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return _locate(combiner, plan, x, dim, keepdim, x.dtype, torch.int64)


def position(combiner: Combiner, plan: Plan, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    require(x.dtype != torch.bool)
    return _locate(combiner, plan, x, dim, keepdim, torch.int64)[0]


def truth(
    combiner: Combiner, plan: Plan, x: Tensor, dims: int | Sequence[int] | None = None, keepdim: bool = False
) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    axes = axes_of(x, [dims] if isinstance(dims, int) else dims, keepdim, none_if_empty=True)
    reduction = Reduction(combiner, torch.bool, (torch.int32,))
    return reduce(plan, reduction, x, axes, torch.uint8 if x.dtype == torch.uint8 else torch.bool)[0]


_ANY_DIMS = "Any set of dimensions or the whole tensor; floats, integers and bool"
_ONE_DIM = "One dimension or the whole tensor. NaN wins, and then the first of equal elements"

for _name, _logical, _values, _located in (
    ("max", "any", MAXIMUM, _FIRST_MAXIMUM),
    ("min", "all", _MINIMUM, _FIRST_MINIMUM),
):
    register(f"a{_name}", f"a{_name}", covers=_ANY_DIMS)(functools.partial(extreme, _values))
    register(_name, _name, covers=_ONE_DIM)(functools.partial(extreme, _values))
    register(f"{_name}.dim", _name)(functools.partial(extreme_and_position, _located))
    register(f"arg{_name}", f"arg{_name}", covers=_ONE_DIM)(
        functools.partial(position, _located._replace(finish=_position))
    )
    for _overload in _logical, f"{_logical}.dim", f"{_logical}.dims":
        register(_overload, _logical, covers=_ANY_DIMS)(functools.partial(truth, _values))
