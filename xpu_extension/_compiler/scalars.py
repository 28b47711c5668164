"""The functions of one element that lowering adds to those of the ops."""

from __future__ import annotations

from ..ops.core.dtypes import divide
from ..ops.core.language import jit, tl


@jit
def plus(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@jit
def minus(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def over(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return divide(a, b)


@jit
def differ(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@jit
def less_residue(squares: tl.tensor, residue: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The sum of squared deviations, once the mean has moved by the residue."""
    squares -= count * residue * residue
    return tl.where(squares < 0, 0, squares)


@jit
def within(position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (position >= low) & (position < high)


@jit
def within_vectors(position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Where each 8 neighbours lie inside or outside together, which Triton cannot see and vector loads need."""
    inside = (position >= low) & (position < high)
    return tl.max_constancy(inside, [8] if len(inside.shape) == 1 else [1, 8])


@jit
def both(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@jit
def choose(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@jit
def kept(seed: tl.tensor, position: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Dropout's mask, as _custom_ops/dropout_mask.py defines it. The elements of a vector share one draw."""
    place = position.to(tl.uint64) // 8
    zero = tl.zeros(place.shape, tl.uint32)
    a, b, c, d = tl.philox(seed, place.to(tl.uint32), (place >> 32).to(tl.uint32), zero, zero, 7)
    is_odd = (position & 2) != 0
    word = tl.where((position & 4) != 0, tl.where(is_odd, d, c), tl.where(is_odd, b, a))
    return tl.where((position & 1) != 0, word >> 16, word & 0xFFFF).to(tl.int32) >= threshold
