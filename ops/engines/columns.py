"""The column engine: sums down the columns of tall matrices, and maps with a few constants for each column.

A tensor is seen as (samples, rows, columns). A *unit* is a block of one sample's columns, and its rows are dealt out to
*splits*, a program each, one tile at a time. So programs that run side by side sweep through memory together. A map
goes through the tiles backwards, to find the last ones of an earlier sum still in cache.

A `BODY` takes the constants and the sources' values on one tile. It returns a result, or the terms of several sums.
"""

from __future__ import annotations

from typing import NamedTuple

from ..core.addressing import offsets
from ..core.dtypes import convert
from ..core.language import jit, tl
from ..core.plan import Number


class Extent(NamedTuple):
    rows: Number
    columns: Number
    block: Number
    """Columns in a unit, at most a tile's."""
    splits: Number


class ColumnLayout(NamedTuple):
    """A tile is several subtiles of `rows` by `columns`. They share their sums, which leaves the registers to loads."""

    rows: int
    columns: int
    subtiles: tuple[int, ...]
    stages: int


class Place(NamedTuple):
    """A program's part of the work. Made inside a kernel."""

    unit: tl.tensor
    split: tl.tensor
    sample: tl.tensor
    column: tl.tensor
    present: tl.tensor
    """Whether each column is one of the unit's."""


@jit
def place_of(program: tl.tensor, extent: tl.tuple, TILE: tl.tuple, SPLITS_WAIT: tl.constexpr) -> tl.tuple:
    """Splits that wait for each other are neighbours. Otherwise blocks are, so that whole rows are read at one time."""
    blocks = tl.cdiv(extent.columns, extent.block)
    if SPLITS_WAIT:
        unit, split = program // extent.splits, program % extent.splits
    else:
        unit, split = program // blocks // extent.splits * blocks + program % blocks, program // blocks % extent.splits
    lane = tl.arange(0, TILE.columns)[None, :]
    column = unit % blocks * extent.block + lane
    present = (lane < extent.block) & (column < extent.columns)
    return Place(unit, split.to(tl.int32), unit // blocks, column, present)


@jit
def rows_of(split: tl.tensor, extent: tl.tuple, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """How many that split has."""
    step = extent.splits * TILE_ROWS
    return extent.rows // step * TILE_ROWS + tl.minimum(
        tl.maximum(extent.rows % step - split * TILE_ROWS, 0), TILE_ROWS
    )


@jit
def _load(source: tl.tuple, place: tl.tuple, row: tl.tensor, rows: tl.tensor, LAST_USE: tl.constexpr) -> tl.tensor:
    pointers, mask = source[0] + offsets(source, (place.sample, row, place.column)), place.present & (row < rows)
    if LAST_USE:
        return tl.load(pointers, mask, 0, eviction_policy="evict_first")
    else:
        return tl.load(pointers, mask, 0)


@jit
def _load_all(sources: tl.tuple, place: tl.tuple, row: tl.tensor, rows: tl.tensor, LAST_USE: tl.constexpr) -> tl.tuple:
    return [_load(source, place, row, rows, LAST_USE) for source in sources]


@jit
def merged(
    counts: tl.tensor, total: tl.tensor, bases: tl.tensor, shifts: tl.tensor, squares: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    """The mean and the sum of squared deviations of several parts together. A part's own mean is `base + shift`."""
    held, share = counts > 0, 1 / total
    origin = tl.sum(tl.where(held, counts * (bases + shifts), 0), AXIS, keep_dims=True) * share
    # The origin is rounded, which the residue makes up for.
    deviations = tl.where(held, bases - origin + shifts, 0)
    residue = tl.sum(counts * deviations, AXIS, keep_dims=True) * share
    squares = tl.sum(tl.where(held, squares, 0) + counts * deviations * deviations, AXIS, keep_dims=True)
    squares -= total * residue * residue
    return origin + residue, tl.where(squares < 0, 0, squares)


@jit
def column_moments(
    x: tl.tuple, place: tl.tuple, split: tl.tensor, extent: tl.tuple, TILE: tl.tuple, COMPUTE: tl.constexpr
) -> tl.tuple:
    """The mean and the sum of squared deviations of each column, over the rows of one split.

    As in moments.streamed, each lane sums deviations from an element of its own.
    """
    TILE_ROWS: tl.constexpr = TILE.rows * len(TILE.subtiles)
    lane, start = tl.arange(0, TILE.rows)[:, None], split.to(place.sample.dtype) * TILE_ROWS
    pivots = _load(x, place, start + lane, extent.rows, False).to(COMPUTE)
    sums, squares = tl.zeros(pivots.shape, COMPUTE), tl.zeros(pivots.shape, COMPUTE)
    for first in tl.range(start, extent.rows, extent.splits * TILE_ROWS, num_stages=TILE.stages):
        values = [_load(x, place, first + i * TILE.rows + lane, extent.rows, False) for i in TILE.subtiles]
        for i in tl.static_range(len(values)):
            deviations = values[i].to(COMPUTE) - pivots * (first + i * TILE.rows + lane < extent.rows).to(COMPUTE)
            sums += deviations
            squares += deviations * deviations
    rows = rows_of(split, extent, TILE_ROWS)
    counts = tl.cdiv(tl.maximum(rows - lane, 0), TILE.rows).to(COMPUTE)
    shifts = sums * (1 / tl.maximum(counts, 1))
    return merged(counts, rows.to(COMPUTE), pivots, shifts, squares - sums * shifts, 0)


@jit
def column_sums(
    sources: tl.tuple,
    constants: tl.tuple,
    BODY: tl.constexpr,
    place: tl.tuple,
    split: tl.tensor,
    extent: tl.tuple,
    TILE: tl.tuple,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The sum of each of the body's terms down each column, over the rows of one split."""
    TILE_ROWS: tl.constexpr = TILE.rows * len(TILE.subtiles)
    lane, start = tl.arange(0, TILE.rows)[:, None], split.to(place.sample.dtype) * TILE_ROWS
    zeros = tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    totals = [zeros for _ in BODY(constants, [zeros for _ in sources])]
    for first in tl.range(start, extent.rows, extent.splits * TILE_ROWS, num_stages=TILE.stages):
        loaded = [_load_all(sources, place, first + i * TILE.rows + lane, extent.rows, False) for i in TILE.subtiles]
        for i in tl.static_range(len(loaded)):
            terms = BODY(constants, [value.to(COMPUTE) for value in loaded[i]])
            added = ()  # type: tl.tuple
            for j in tl.static_range(len(terms)):
                added = added + (totals[j] + tl.where(first + i * TILE.rows + lane < extent.rows, terms[j], 0),)
            totals = added
    return [tl.sum(total, 0, keep_dims=True) for total in totals]


@jit
def map_columns(
    out: tl.tuple,
    sources: tl.tuple,
    constants: tl.tuple,
    BODY: tl.constexpr,
    place: tl.tuple,
    extent: tl.tuple,
    TILE: tl.tuple,
    COMPUTE: tl.constexpr,
) -> None:
    """Store the body's result on the rows of the program's own split."""
    TILE_ROWS: tl.constexpr = TILE.rows * len(TILE.subtiles)
    lane, start = tl.arange(0, TILE.rows)[:, None], place.split.to(place.sample.dtype) * TILE_ROWS
    steps = tl.cdiv(extent.rows - start, extent.splits * TILE_ROWS)
    for step in tl.range(0, steps, num_stages=TILE.stages):
        first = start + (steps - 1 - step) * (extent.splits * TILE_ROWS)
        loaded = [_load_all(sources, place, first + i * TILE.rows + lane, extent.rows, True) for i in TILE.subtiles]
        for i in tl.static_range(len(loaded)):
            row = first + i * TILE.rows + lane
            result = convert(BODY(constants, [value.to(COMPUTE) for value in loaded[i]]), out[0].dtype.element_ty)
            pointers = out[0] + offsets(out, (place.sample, row, place.column))
            tl.store(pointers, result, place.present & (row < extent.rows), eviction_policy="evict_first")
