"""The engine for a compiled graph's groups: a generated body, run on each tile of (batch, rows, columns).

A body is straight-line code. It takes `(pointers, numbers, fixed, at, live)`, where `at` has the offsets and the mask
of each distinct layout on this tile, `live` the mask of each axis, and `fixed` the values that are the same on every
row. It may reduce along the columns, which then fit in one tile, and it returns the terms to reduce down the rows.
A layout is a tuple of (axis, axis layout) for the axes along which a tensor varies, so a broadcast one is read once.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..core.addressing import cdiv, locate, power_of_two
from ..core.dtypes import convert
from ..core.language import compiled_with, jit, tl
from ..core.plan import Device, Number
from .columns import merged, rows_of
from .reduction import MAX_CHAIN
from .rows import RowTile

MAX_WIDTH = 8192
"""Of a row that is reduced in registers."""
MAX_SPLITS = 1024


class Reduction(enum.IntEnum):
    """The kernels spell out these numbers: they cannot read a plain global."""

    SUM = 0
    MAX = 1
    MIN = 2
    MOMENTS = 3
    """A count, a mean and a sum of squared deviations."""


class Extent(NamedTuple):
    rows: Number
    columns: Number
    splits: Number
    """The programs among which the rows of a batch are dealt out, a tile at a time."""


@jit
def _place(layout: tl.tuple, indices: tl.tuple, live: tl.tuple) -> tl.tuple:
    offset, mask = locate(indices[layout[0][0]], layout[0][1]), live[layout[0][0]]
    for i in tl.static_range(1, len(layout)):
        offset, mask = offset + locate(indices[layout[i][0]], layout[i][1]), mask & live[layout[i][0]]
    return offset, mask


@jit
def load(pointer: tl.tensor, place: tl.tuple) -> tl.tensor:
    return tl.load(pointer + place[0], place[1])


@jit
def zeros_as_loaded(pointer: tl.tensor, position: tl.tensor, never: tl.tensor) -> tl.tensor:
    """Zeros in the layout of a vector load, which reads nothing.

    What is computed from positions alone gets one element to a thread, where neighbours cannot share any work.
    """
    zeros = tl.load(pointer.to(tl.pointer_type(tl.int32)) + position, never, 0)
    return tl.max_constancy(zeros, [8] if len(zeros.shape) == 1 else [1, 8])


@jit
def store(pointer: tl.tensor, place: tl.tuple, value: tl.tensor) -> None:
    tl.store(pointer + place[0], convert(value, pointer.dtype.element_ty), place[1])


@jit
def add_to(pointer: tl.tensor, place: tl.tuple, value: tl.tensor) -> None:
    tl.atomic_add(pointer + place[0], value + tl.zeros(place[0].shape, value.dtype), place[1], sem="relaxed")


@jit
def only_where(place: tl.tuple, condition: tl.tensor) -> tl.tuple:
    return tl.broadcast(place[0], place[1] & condition)


@jit
def wrapped(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(index < 0, index + size, index)


@jit
def in_bounds(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.int64).to(tl.uint64) < size.to(tl.uint64)


@jit
def indexed(place: tl.tuple, index: tl.tensor, stride: tl.tensor, valid: tl.tensor) -> tl.tuple:
    return tl.broadcast(place[0] + index.to(place[0].dtype) * stride, place[1] & valid)


@jit
def _start(DTYPE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND == 1:
        return tl.full((1, 1), float("-inf") if DTYPE.is_floating() else DTYPE.get_int_min_value(), DTYPE)
    elif KIND == 2:
        return tl.full((1, 1), float("inf") if DTYPE.is_floating() else DTYPE.get_int_max_value(), DTYPE)
    else:
        return tl.zeros((1, 1), DTYPE)


@jit
def reduce(values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    values = tl.where(mask, values, _start(values.dtype, KIND))
    if KIND == 0:
        return tl.sum(values, AXIS, keep_dims=True)
    else:
        result = tl.max(values, AXIS, keep_dims=True) if KIND == 1 else tl.min(values, AXIS, keep_dims=True)
        if values.dtype.is_floating():
            # Those two drop NaN.
            result += tl.sum(tl.where(values == values, 0, values), AXIS, keep_dims=True)
        return result


@jit
def _accumulated(
    state: tl.tuple, term: tl.tensor, mask: tl.tensor, is_first: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """As in moments.streamed, each lane sums deviations from an element of its own."""
    total, squares, pivot = state
    if KIND == 3:
        pivot = tl.where(is_first, term, pivot)
        term -= pivot
    term = tl.where(mask, term, _start(total.dtype, KIND))
    if KIND == 1 or KIND == 2:
        total = tl.where(((term > total) if KIND == 1 else (term < total)) | (term != term), term, total)
    else:
        total += term
    if KIND == 3:
        squares += term * term
    return total, squares, pivot


@jit
def _store_partials(partials: tl.tuple, state: tl.tuple, place: tl.tuple, count: tl.tensor, KIND: tl.constexpr) -> None:
    if KIND == 3:
        ROWS: tl.constexpr = state[0].shape[0]
        counts = tl.cdiv(tl.maximum(count - tl.arange(0, ROWS)[:, None], 0), ROWS).to(state[0].dtype)
        shifts, count = state[0] / tl.maximum(counts, 1), count.to(state[0].dtype)
        mean, squares = merged(counts, count, state[2], shifts, state[1] - state[0] * shifts, 0)
        store(partials[0], place, count)
        store(partials[1], place, mean)
        store(partials[2], place, squares)
    else:
        store(partials[0], place, reduce(state[0], tl.full((1, 1), 1, tl.int1), KIND, 0))


@jit
def _fresh(partials: tl.tuple, TILE: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    start = tl.broadcast_to(_start(partials[0].dtype.element_ty, KIND), (TILE.rows, TILE.columns))
    return start, start, start


@jit
def _run_linear(
    pointers: tl.tuple, numbers: tl.tuple, layouts: tl.tuple, index: tl.tensor, mask: tl.tensor, BODY: tl.constexpr
) -> None:
    zero, true = tl.zeros((1,), index.dtype), tl.full((1,), 1, tl.int1)
    indices, live = (zero, zero, index, zero), (true, true, mask, true)
    BODY(pointers, numbers, (zero,), [_place(layout, indices, live) for layout in layouts], live)


_options = compiled_with(debug=True, sanitize_overflow=False, enable_reflect_ftz=False)


@_options
@jit
def fused_linear(
    pointers: tl.tuple,
    numbers: tl.tuple,
    layouts: tl.tuple,
    count: tl.tensor,
    BODY: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE_VECTORS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A map on a single row. A mask that may cut a vector is for the last program alone, in a copy of the body."""
    start = tl.program_id(0).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if WHOLE_VECTORS:
        _run_linear(pointers, numbers, layouts, index, index < count, BODY)
    elif start + BLOCK <= count:
        _run_linear(pointers, numbers, layouts, index, tl.full((1,), 1, tl.int1), BODY)
    else:
        _run_linear(pointers, numbers, layouts, index, index < count, BODY)


@_options
@jit
def fused_tiles(
    pointers: tl.tuple,
    numbers: tl.tuple,
    layouts: tl.tuple,
    fixed: tl.tuple,
    partials: tl.tuple,
    extent: tl.tuple,
    BODY: tl.constexpr,
    KINDS: tl.tuple,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """`fixed` has (pointer, number of its layout) for each value that is loaded before the loop over the rows.

    Each term of the body has a kind, and `partials` of shape (batch, splits, columns): one, or three for moments.
    """
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(extent.columns, TILE.columns)
    column = program % blocks * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    start, step = program // blocks % extent.splits * TILE.rows, extent.splits.to(INDEX) * TILE.rows
    zero, true, lane = tl.zeros((1, 1), INDEX), tl.full((1, 1), 1, tl.int1), tl.arange(0, TILE.rows)[:, None]
    batch, present = zero + program // blocks // extent.splits, column < extent.columns
    at = [_place(layout, (batch, zero, column, zero), (true, true, present, true)) for layout in layouts]
    values = [load(one[0], at[one[1]]) for one in fixed]
    states = [_fresh(partials[kind[0]], TILE, kind[1]) for kind in KINDS]
    for first in tl.range(start, extent.rows, step, num_stages=TILE.stages):
        row = first + lane
        indices, live = (batch, row, column, zero), (true, row < extent.rows, present, true)
        terms = BODY(pointers, numbers, values, [_place(layout, indices, live) for layout in layouts], live)
        states = [_accumulated(states[kind[0]], terms[kind[0]], live[1], first == start, kind[1]) for kind in KINDS]
    count = rows_of(program // blocks % extent.splits, extent, TILE.rows)
    place = program // blocks * extent.columns + column, present
    for i in tl.static_range(len(KINDS)):
        _store_partials(partials[i], states[i], place, count, KINDS[i][1])


def row_tile(width: int, is_fast: bool, is_heavy: bool) -> RowTile:
    """For rows that are reduced in registers. A heavy body gets fewer elements a thread, to spare registers.

    Unless the columns are the fast axis they are partial sums, which come in three widths to bound the compilations.
    """
    if not is_fast:
        columns = next(columns for columns in (16, 256, MAX_SPLITS, MAX_WIDTH) if columns >= width)
        return RowTile(max(4096 // columns, 4 if columns <= MAX_SPLITS else 1), columns, 256)
    # Short rows that hold no whole vectors take a load and a shuffle for each element.
    columns, per_thread = power_of_two(width), 4 if width < 32 and width % 4 else 8 if is_heavy else 16
    # Sums within one warp need no barrier. Short rows fit in one anyway.
    threads = min(512, max(128 if is_heavy or columns < 512 else 32, columns // per_thread))
    if width % 2 and 32 < columns <= 32 * per_thread:
        threads = 32  # single elements would spread each row over several warps
    return RowTile(max(1, threads * per_thread // columns), columns, threads)


def column_tile(rows: int, columns: int, run: int, is_fast: bool, element_bytes: int) -> RowTile:
    """For a reduction down the rows alone. `run` elements lie side by side: along the columns if those are fast."""
    area = 4096 if element_bytes <= 2 else 2048
    if is_fast:
        across = min(max(8, power_of_two(run)), 128 if run % 128 == 0 else 64)
    else:
        across = area // min(area, max(32, power_of_two(rows if run >= 256 else run))) if columns > 1 else 1
    return RowTile(area // across, across, 256)


def dealt(device: Device, tile: RowTile, rows: int, units: int, element_bytes: int, chain: int) -> tuple[RowTile, int]:
    """The tile with its prefetching, and the splits, for `units` blocks of columns and batches that reduce their rows.

    One wave of long programs leaves few partial sums, unless accuracy needs sums of fewer than `chain` MAX_CHAINs.
    With no `element_bytes` nothing is prefetched.
    """
    resident = max(1, 512 // tile.threads)  # more may not fit in the registers
    tile = (
        tile.prefetching(device, resident, tile.columns, element_bytes)
        if element_bytes
        else tile._replace(resident=resident)
    )
    steps, wave = cdiv(rows, tile.rows), max(1, tile.resident * device.multiprocessors // units)
    splits = min(wave * cdiv(steps, wave * chain * MAX_CHAIN), cdiv(steps, 4), MAX_SPLITS)
    return tile, max(1, min(splits, device.max_programs // units))
