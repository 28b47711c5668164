"""Forward pass of the norms on rows too wide for registers.

A row is read twice, the second time from cache if it is still there. When rows are too few to fill the device they are
cut into segments, and the first reading is a launch of its own.
"""

from __future__ import annotations

from typing import Any

import torch

from .addressing import cdiv, offsets
from .dtypes import compute_type, convert
from .language import jit, tl
from .moments import inverse_deviation, pooled, record, streamed
from .plan import Device, Plan, integer
from .rows import NO_GATE, Gate, RowTile

MAX_SEGMENTS = 256


@jit
def segment_moments(
    x: tl.tuple,
    partials: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    COLUMNS: tl.constexpr,
    PARTS: tl.tuple,
    STAGES: tl.constexpr,
    CENTRE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    segments = tl.cdiv(width, segment)
    start = program % segments * segment
    length = tl.minimum(segment, width - start)
    mean, variance = streamed(
        x, program // segments, start, length, COLUMNS, PARTS, STAGES, CENTRE, partials.dtype.element_ty
    )
    tl.store(partials + 2 * program, mean)
    tl.store(partials + 2 * program + 1, variance * length)


@jit
def _parameter(
    parameter: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    LONG_PLANES: tl.constexpr,
) -> tl.tensor:
    """A row norm's parameters have a value for each column. A group norm's are a matrix, constant over each plane."""
    if len(parameter) == 2:
        return tl.load(parameter[0] + offsets(parameter, (column,)), column < width, 0)
    elif LONG_PLANES:
        # The columns lie in at most two planes.
        early = offsets(parameter, (row, first))
        late = offsets(parameter, (row, tl.minimum(first + column.shape[0], width) - 1))
        is_early = offsets(parameter, (row, column)) == early
        return tl.where(is_early, tl.load(parameter[0] + early), tl.load(parameter[0] + late))
    else:
        # Without a mask, the compiler loads once for each vector.
        return tl.load(parameter[0] + tl.where(column < width, offsets(parameter, (row, column)), 0))


@jit
def wide_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    gate: tl.tuple,
    GATE: tl.constexpr,
    partials: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    COLUMNS: tl.constexpr,
    PARTS: tl.tuple,
    STAGES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    LONG_PLANES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each segment of a row. Without `partials` from `segment_moments`, a segment is the whole row."""
    COMPUTE: tl.constexpr = eps.dtype
    segments = tl.cdiv(width, segment)
    row = tl.program_id(0).to(INDEX) // segments
    start = tl.program_id(0).to(INDEX) % segments * segment
    length = tl.minimum(segment, width - start)
    if partials is None:
        mean, variance = streamed(x, row, start, length, COLUMNS, PARTS, STAGES, statistics[0] is not None, COMPUTE)
    else:
        which = tl.arange(0, SEGMENTS)
        used, pair = which < segments, partials + 2 * (row * segments + which)
        counts = tl.where(used, tl.minimum(segment, width - which.to(INDEX) * segment), 0).to(COMPUTE)
        mean, variance = pooled(counts, tl.load(pair, used, 0), tl.load(pair + 1, used, 0), width)
    rstd = inverse_deviation(variance, eps)
    record(statistics, row, start == 0, mean, variance, rstd)

    steps = tl.cdiv(length, COLUMNS)
    for step in tl.range(steps, num_stages=STAGES):
        # Backwards, since the end of the row was read last.
        first = start + (steps - 1 - step) * COLUMNS
        column = first + tl.arange(0, COLUMNS)
        live = column < width
        values = tl.load(x[0] + offsets(x, (row, column)), live, 0, eviction_policy="evict_first")
        values = (values.to(COMPUTE) - mean) * rstd
        if weight is not None:
            values *= _parameter(weight, row, first, column, width, LONG_PLANES).to(COMPUTE)
        if bias is not None:
            values += _parameter(bias, row, first, column, width, LONG_PLANES).to(COMPUTE)
        if GATE is not None:
            rows = row + tl.zeros((1, 1), INDEX)
            values *= tl.reshape(
                GATE(gate, rows, rows >= 0, first, column[None, :], live[None, :], COMPUTE), (COLUMNS,)
            )
        y_pointers = y[0] + offsets(y, (row, column))
        tl.store(y_pointers, convert(values, y[0].dtype.element_ty), live, eviction_policy="evict_first")


def wide_tile(device: Device, rows: int, itemsize: int) -> RowTile:
    """With few programs on a multiprocessor, each has to prefetch."""
    if rows >= 4 * device.multiprocessors:
        return RowTile(1, 8192 // max(2, itemsize), 256)
    return RowTile(1, 16384 // max(2, itemsize), 512, stages=3 if device.shared_bytes > 2**17 else 1)


def segment_length(device: Device, rows: int, width: int, columns: int) -> int:
    """Rows are cut into segments only when there are too few of them to fill the device."""
    if rows >= device.multiprocessors or width <= 4 * columns:
        return width
    segments = min(MAX_SEGMENTS, max(2, 2 * device.multiprocessors // rows))
    return cdiv(width, segments * columns) * columns


def normalise_wide_rows(
    plan: Plan, arguments: tuple[Any, ...], gate: Gate, rows: int, width: int, index: torch.dtype, plane: int = 0
) -> None:
    """`arguments` are those of `wide_norm` up to `eps`. `plane` is a group norm's plane size."""
    source, centre = arguments[0], arguments[4][0] is not None
    x = source.tensor
    tile = wide_tile(plan.device, rows, x.dtype.itemsize)
    if 0 < plane < tile.columns or gate is not NO_GATE:
        tile = tile._replace(stages=1)  # the compiler would prefetch a parameter or a gate for every element
    segment = segment_length(plan.device, rows, width, tile.columns)
    programs, partials = rows * cdiv(width, segment), None
    parts = tuple(range(max(1, tile.columns // (tile.threads * x.vector))))
    sizes = integer(width, x.vector), integer(segment, x.vector), tile.columns, parts, tile.stages
    if segment < width:
        partials = plan.allocate(compute_type(x.dtype), (programs, 2))
        plan.launch(segment_moments, programs, source, partials, *sizes, centre, index, threads=tile.threads)
    plan.launch(
        wide_norm,
        programs,
        *arguments,
        *gate[:2],
        partials,
        *sizes,
        MAX_SEGMENTS,
        plane >= tile.columns,
        index,
        threads=tile.threads,
    )
