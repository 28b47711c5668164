"""What a reduction computes. The reduction engine decides in which order, and the combiner knows nothing of layouts.

A *state* is a tuple of tiles that sums up, lane by lane, the elements seen so far. One of a single tile must be fit to
add as a term. Only Triton's own `sum`, `max` and `min` run across lanes, since the interpreter takes any other
reduction one element at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.language import jit, tl
from ..scalar.libdevice import exp


@jit
def first(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return values[0]


@jit
def whole_state(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    return state


class Combiner(NamedTuple):
    start: Any
    """(SHAPE, TYPES) gives the state of no elements."""
    add: Any
    """(state, terms, masks, positions) gives the state after a step. The last three have a tile for each subtile."""
    merge: Any
    """(state, AXIS) gives the state of all lanes along that axis together, and keeps the axis."""
    finish: Any = whole_state
    """(state, parameters) gives a tile for each output."""
    term: Any = first
    """(values, parameters) gives what is added, from a tile of each source. What is masked was read as zero."""


@jit
def zeros(SHAPE: tl.tuple, TYPES: tl.tuple) -> tl.tuple:
    return [tl.zeros(SHAPE, TYPE) for TYPE in TYPES]


@jit
def total_of(terms: tl.tuple) -> tl.tensor:
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    return total


@jit
def replace_masked(terms: tl.tuple, masks: tl.tuple, other: tl.tensor) -> tl.tuple:
    replaced = ()  # type: tl.tuple
    for i in tl.static_range(len(terms)):
        replaced = replaced + (tl.where(masks[i], terms[i], other),)
    return replaced


@jit
def _add_sum(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    return (state[0] + total_of(terms),)


@jit
def _merge_sums(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    return (tl.sum(state[0], AXIS, keep_dims=True),)


SUM = Combiner(zeros, _add_sum, _merge_sums)
"""It ignores the masks, so the term of zero must be zero."""


@jit
def lowest(SHAPE: tl.tuple, TYPE: tl.constexpr) -> tl.tensor:
    return tl.full(SHAPE, -float("inf") if TYPE.is_floating() else -(2 ** (TYPE.primitive_bitwidth - 1)), TYPE)


@jit
def _start_maximum(SHAPE: tl.tuple, TYPES: tl.tuple) -> tl.tuple:
    return (lowest(SHAPE, TYPES[0]),)


@jit
def _add_maximum(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    top = state[0]
    for i in tl.static_range(len(terms)):
        top = tl.where(masks[i], tl.maximum(top, terms[i], propagate_nan=tl.PropagateNan.ALL), top)
    return (top,)


@jit
def _merge_maxima(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    top = tl.max(state[0], AXIS, keep_dims=True)
    if top.dtype.is_floating():
        top = tl.where(tl.max((state[0] != state[0]).to(tl.int32), AXIS, keep_dims=True) > 0, float("nan"), top)
    return (top,)


MAXIMUM = Combiner(_start_maximum, _add_maximum, _merge_maxima)
"""Of floats or signed integers of at least 32 bits. NaN wins."""


@jit
def decay(d: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """exp(d). Half precision has neither the need nor the time for the last bits."""
    return tl.exp2(d * 1.4426950408889634) if HALF else exp(d)


@jit
def largest_finite(SHAPE: tl.tuple, TYPE: tl.constexpr) -> tl.tensor:
    return tl.full(SHAPE, 1.7976931348623157e308 if TYPE.is_fp64() else 3.4028234663852886e38, TYPE)


@jit
def _start_exponentials(SHAPE: tl.tuple, TYPES: tl.tuple) -> tl.tuple:
    return -largest_finite(SHAPE, TYPES[0]), tl.zeros(SHAPE, TYPES[1])


@jit
def _with_exponentials(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    before, total = state
    top, terms = before, replace_masked(terms, masks, -float("inf"))
    for i in tl.static_range(len(terms)):
        top = tl.maximum(top, terms[i])
    top = tl.minimum(top, largest_finite((), top.dtype))
    return top, total * decay(before - top, HALF) + total_of([decay(term - top, HALF) for term in terms])


@jit
def _pooled_exponentials(state: tl.tuple, AXIS: tl.constexpr, HALF: tl.constexpr) -> tl.tuple:
    top = tl.max(state[0], AXIS, keep_dims=True)
    return top, tl.sum(state[1] * decay(state[0] - top, HALF), AXIS, keep_dims=True)


@jit
def _add_exponentials(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    return _with_exponentials(state, terms, masks, False)


@jit
def _add_rough_exponentials(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    return _with_exponentials(state, terms, masks, True)


@jit
def _merge_exponentials(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    return _pooled_exponentials(state, AXIS, False)


@jit
def _merge_rough_exponentials(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    return _pooled_exponentials(state, AXIS, True)


def exponentials(half: bool, finish: Any) -> Combiner:
    """The state is the maximum and the total of exp(x - maximum), for a result that may be in `half` precision.

    The maximum is held to finite numbers, so that no infinity is subtracted from another.
    """
    if half:
        return Combiner(_start_exponentials, _add_rough_exponentials, _merge_rough_exponentials, finish)
    return Combiner(_start_exponentials, _add_exponentials, _merge_exponentials, finish)
