"""The ways in which the indirect engine writes through indices, where several elements may meet in one place.

Each takes the tensor's pointer, then offsets, values and a mask of one shape, and `Neighbours`.
"""

from __future__ import annotations

from typing import NamedTuple

from ..core.language import jit, tl
from ..core.plan import Number


class Neighbours(NamedTuple):
    """GPUs add half precision atomically in aligned pairs. A lone element takes a loop, which crawls on collisions."""

    paired: bool
    """Add to the element's whole pair, with -0.0 for its neighbour. The offsets must then have one dimension."""
    odd: bool
    """The tensor's `last` element has no neighbour."""
    last: Number


@jit
def store(base: tl.tensor, offset: tl.tensor, value: tl.tensor, mask: tl.tensor, neighbours: tl.tuple) -> None:
    tl.store(base + offset, value, mask)


@jit
def add(base: tl.tensor, offset: tl.tensor, value: tl.tensor, mask: tl.tensor, neighbours: tl.tuple) -> None:
    if neighbours.paired:
        if neighbours.odd:
            tl.atomic_add(base + offset, value, mask & (offset == neighbours.last), sem="relaxed")
            mask &= offset != neighbours.last
        half = tl.arange(0, 2)[None, :]
        nothing = tl.full((), -(2**15), tl.int16).to(value.dtype, bitcast=True)
        pair = tl.where((offset & 1)[:, None] == half, value[:, None], nothing)
        tl.atomic_add(base + ((offset >> 1)[:, None] * 2 + half), pair, mask[:, None], sem="relaxed")
    else:
        tl.atomic_add(base + offset, value, mask, sem="relaxed")


@jit
def sum_piles(place: tl.tensor, value: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """The values and mask to `add` in their stead, for a tile whose rows each go to one row of the target.

    Clamped or sorted indices pile up on a row's least and greatest place, where atomics would queue. The last element
    of either pile takes its whole sum.
    """
    column = tl.arange(0, value.shape[1])[None, :]
    high = tl.max(tl.where(valid, place, -1), 1, keep_dims=True)
    low = tl.min(tl.where(valid, place, high), 1, keep_dims=True)
    for end in tl.static_range(2):
        piled = valid & (place == (low if end else high))
        last = column == tl.max(tl.where(piled, column, -1), 1, keep_dims=True)
        value = tl.where(last, tl.sum(tl.where(piled, value, 0), 1, keep_dims=True), value)
        valid &= last | ~piled
    return value, valid


@jit
def _keep_extreme(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor, GREATEST: tl.constexpr) -> None:
    """Floats are compared as integers, so a NaN is written with the bits that beat every number.

    A look at the target first finds a NaN with other bits there, and spares the atomics that would change nothing.
    """
    current = tl.load(pointers, mask)
    mask &= ~(value < current if GREATEST else value > current)
    if current.dtype.is_floating():
        BITS: tl.constexpr = tl.int64 if current.dtype.is_fp64() else tl.int32
        winner = tl.full((), BITS.get_int_max_value() if GREATEST else -1, BITS).to(current.dtype, bitcast=True)
        value = tl.where((value != value) | (current != current), winner, value)
    if GREATEST:
        tl.atomic_max(pointers, value, mask, sem="relaxed")
    else:
        tl.atomic_min(pointers, value, mask, sem="relaxed")


@jit
def maximum(base: tl.tensor, offset: tl.tensor, value: tl.tensor, mask: tl.tensor, neighbours: tl.tuple) -> None:
    _keep_extreme(base + offset, value, mask, True)


@jit
def minimum(base: tl.tensor, offset: tl.tensor, value: tl.tensor, mask: tl.tensor, neighbours: tl.tuple) -> None:
    _keep_extreme(base + offset, value, mask, False)
