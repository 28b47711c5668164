"""Forward pass of the row norms: y = (x - mean) * rstd * weight + bias, with rstd = 1 / sqrt(variance + eps).

The variance always comes from deviations, never from a sum of raw squares, so that a large mean cancels nothing.
A row that fits in registers is read once. A wider one is read twice, the second time from cache if it is still there.
"""

from __future__ import annotations

import math

from .addressing import cdiv, index_type, offsets, power_of_two
from .dtypes import compute_type, convert, divide
from .language import jit, tl
from .plan import VECTOR_BYTES, Device, Plan, Scalar, Tensor, integer, real, remembered
from .rows import (
    SECTOR_BYTES,
    RowTile,
    as_matrix,
    as_vector,
    column_parts,
    first_row,
    is_columnar,
    load_edge,
    load_parts,
    load_vector,
    needs_staging,
    peel_of,
    row_count,
    row_sum,
    spanning,
    staged,
    store_part,
)

MAX_SEGMENTS = 256


@jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    variance += eps
    if variance.dtype.is_fp64():
        return 1 / tl.sqrt(variance)
    else:
        # rsqrt would flush a denormal to zero.
        scale = tl.where(variance < 2.0**-100, 2.0**32, 1.0)
        return tl.rsqrt(variance * scale * scale) * scale


@jit
def _quotient(total: tl.tensor, count: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """total / count, exact whenever it can be, at a fifth of the cost of a division."""
    estimate = total * reciprocal
    remainder = tl.fma(-estimate, count.to(total.dtype), total)
    return tl.where(remainder == remainder, tl.fma(remainder, reciprocal, estimate), estimate)


@jit
def _refined(mean: tl.tensor, residue: tl.tensor, variance: tl.tensor) -> tl.tuple:
    """The correction to a rounded mean, and the variance about the corrected one.

    `residue` is the mean of the deviations. It makes a constant row come out as exactly zero. Where the mean is
    smaller than the spread, the deviations are rounded more coarsely than the mean was, and it is ignored.
    """
    residue = tl.where(mean * mean > variance, residue, 0)
    variance -= residue * residue
    return residue, tl.where(variance < 0, 0, variance)


@jit
def standardise(
    values: tl.tuple,
    parts: tl.tuple,
    width: tl.tensor,
    per_column: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.tuple,
    REFINE: tl.constexpr,
) -> tl.tuple:
    """Returns (x - mean) * rstd, mean and rstd. Half-precision inputs have too few digits to need REFINE."""
    mean = _quotient(row_sum(values), width, per_column)
    values = [tl.where(parts[i][1], values[i] - mean, 0) for i in PARTS]
    variance = row_sum([value * value for value in values]) * per_column
    if REFINE:
        residue, variance = _refined(mean, _quotient(row_sum(values), width, per_column), variance)
        values = [value - residue for value in values]
        mean += residue
    rstd = inverse_deviation(variance, eps)
    return [value * rstd for value in values], mean, rstd


@jit
def row_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    means: tl.tensor,
    rstds: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    per_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.tuple,
    PEEL: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = eps.dtype
    # A program that loops keeps the parameters in registers. One that does not has better uses for those.
    KEEP: tl.constexpr = STAGES > 1
    program, step = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX) * ROWS
    parts = column_parts(program, width, COLUMNS, PARTS, PEEL)
    if KEEP and weight is not None:
        weights = [load_vector(weight, part[0], part[1], COMPUTE) for part in parts]
    if KEEP and bias is not None:
        biases = [load_vector(bias, part[0], part[1], COMPUTE) for part in parts]
    start, spread = first_row(program, ROWS, PEEL), tl.arange(0, ROWS)[:, None] * PEEL
    edge = load_edge(x, start + spread, rows, parts, PEEL)

    for first in tl.range(start, rows, step, num_stages=STAGES):
        row = first + spread
        live = row < rows
        values = load_parts(x, edge, row, live, parts, PEEL, COMPUTE)
        edge = load_edge(x, row + step, rows, parts, PEEL)
        values, mean, rstd = standardise(values, parts, width, per_column, eps, PARTS, x[0].dtype.element_ty == COMPUTE)
        for i in tl.static_range(len(parts)):
            value = values[i]
            if weight is not None:
                value *= weights[i] if KEEP else load_vector(weight, parts[i][0], parts[i][1], COMPUTE)
            if bias is not None:
                value += biases[i] if KEEP else load_vector(bias, parts[i][0], parts[i][1], COMPUTE)
            store_part(y, value, row, live, parts, i, PEEL)
        tl.store(means + row, convert(mean, means.dtype.element_ty), live)
        tl.store(rstds + row, convert(rstd, rstds.dtype.element_ty), live)


@jit
def pooled(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The mean and the sum of squared deviations of several groups together, from those of each group."""
    mean = divide(tl.sum(counts * means), total)
    variance = divide(tl.sum(squares + counts * (means - mean) * (means - mean)), total)
    residue, variance = _refined(mean, divide(tl.sum(counts * (means - mean)), total), variance)
    return mean + residue, variance * total


@jit
def moments(
    x: tl.tuple, row: tl.tensor, start: tl.tensor, length: tl.tensor, COLUMNS: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tuple:
    """The mean and the sum of squared deviations of a stretch of a row. Each lane runs Welford's update."""
    lane = tl.arange(0, COLUMNS)
    means = tl.zeros((COLUMNS,), COMPUTE)
    squares = tl.zeros((COLUMNS,), COMPUTE)
    for step in range(tl.cdiv(length, COLUMNS)):
        index = step * COLUMNS + lane
        values = tl.load(x[0] + offsets(x, (row, start + index)), index < length, 0, eviction_policy="evict_last")
        before = tl.where(index < length, values.to(COMPUTE) - means, 0)
        share = divide(tl.full((), 1, COMPUTE), tl.full((), 1, COMPUTE) + step)
        means += before * share
        squares += before * before * (1 - share)
    return pooled(((length - lane + COLUMNS - 1) // COLUMNS).to(COMPUTE), means, squares, length)


@jit
def segment_moments(
    x: tl.tuple, partials: tl.tensor, width: tl.tensor, segment: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> None:
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    segments = tl.cdiv(width, segment)
    start = program % segments * segment
    length = tl.minimum(segment, width - start)
    mean, squares = moments(x, program // segments, start, length, COLUMNS, partials.dtype.element_ty)
    tl.store(partials + 2 * program, mean)
    tl.store(partials + 2 * program + 1, squares)


@jit
def wide_row_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    means: tl.tensor,
    rstds: tl.tensor,
    eps: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    COLUMNS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each segment of a row. Without `partials` from `segment_moments`, a segment is the whole row."""
    COMPUTE: tl.constexpr = eps.dtype
    segments = tl.cdiv(width, segment)
    row = tl.program_id(0).to(INDEX) // segments
    start = tl.program_id(0).to(INDEX) % segments * segment
    length = tl.minimum(segment, width - start)
    if partials is None:
        mean, squares = moments(x, row, start, length, COLUMNS, COMPUTE)
    else:
        which = tl.arange(0, SEGMENTS)
        counts = tl.where(which < segments, tl.minimum(segment, width - which.to(INDEX) * segment), 0).to(COMPUTE)
        pair = partials + 2 * (row * segments + which)
        mean, squares = pooled(
            counts, tl.load(pair, which < segments, 0), tl.load(pair + 1, which < segments, 0), width
        )
    rstd = inverse_deviation(divide(squares, width), eps)
    tl.store(means + row, convert(mean, means.dtype.element_ty), start == 0)
    tl.store(rstds + row, convert(rstd, rstds.dtype.element_ty), start == 0)

    steps = tl.cdiv(length, COLUMNS)
    for step in range(steps):
        # Backwards, since the end of the row was read last.
        index = (steps - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)
        column, live = start + index, index < length
        values = tl.load(x[0] + offsets(x, (row, column)), live, 0, eviction_policy="evict_first")
        values = (values.to(COMPUTE) - mean) * rstd
        if weight is not None:
            values *= load_vector(weight, column, live, COMPUTE)
        if bias is not None:
            values += load_vector(bias, column, live, COMPUTE)
        tl.store(y[0] + offsets(y, (row, column)), convert(values, y[0].dtype.element_ty), live)


@remembered
def forward_tile(device: Device, width: int, itemsize: int, peeled: int, columnar: bool) -> RowTile | None:
    """None if a row does not fit in registers. Few threads with many elements each repeat the least work a row."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    if columns * max(4, itemsize) > 131072 or (peeled > 1 and width * max(4, itemsize) > 65536):
        return None
    if columnar and columns <= 1024:
        rows = max(SECTOR_BYTES // itemsize, 2048 // columns)
        return RowTile(rows, columns, max(32, rows * columns // (8 * vector)))
    if columns <= 128:
        # With more threads than columns, the compiler loads the parameters in the layout of the rows.
        return RowTile(512 * vector // columns, columns, 256)
    least, vectors = (32, 4) if itemsize == 2 else (min(128, columns // vector), 2)
    threads = min(512, max(least, power_of_two(cdiv(width, 6 * vector))))
    tile = spanning(max(1, vectors * vector * threads // columns), width, threads, vector)
    if peeled > 1 or 12288 < width * itemsize // 2 <= 16384:
        # Unaligned parameters are slow to load, and a program this large is alone on its multiprocessor.
        return tile.prefetching(device, max(1, 256 // threads), width, itemsize)
    return tile


def wide_tile(itemsize: int) -> RowTile:
    return RowTile(1, 4096, 256)


def segment_length(device: Device, rows: int, width: int, columns: int) -> int:
    """Rows are cut into segments only when there are too few of them to fill the device."""
    if rows >= device.multiprocessors or width <= 8 * columns:
        return width
    segments = min(MAX_SEGMENTS, cdiv(4 * device.multiprocessors, rows))
    return cdiv(width, segments * columns) * columns


def normalise_rows(
    plan: Plan,
    x: Tensor,
    axis: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
    means: Tensor,
    rstds: Tensor,
    y: Tensor,
) -> None:
    """Normalise over the dimensions from `axis` on. The outputs are contiguous."""
    device, itemsize, compute = plan.device, x.dtype.itemsize, compute_type(x.dtype)
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    peeled = peel_of(width, [x])
    tile = forward_tile(device, width, itemsize, peeled, is_columnar(x, axis))
    if needs_staging(x, axis, tile.rows if tile else 1):
        x = staged(plan, x, y)
    source, index = as_matrix(x, axis), index_type(x, *[vector for vector in (weight, bias) if vector])
    shared = source, as_matrix(y, axis), as_vector(weight), as_vector(bias), means, rstds, eps.passed_as(compute)

    if tile:
        extent = row_count(rows, axis, x), integer(width, x.vector), real(1 / width, compute)
        programs = tile.programs(device, rows, peeled)
        plan.launch(row_norm, programs, *shared, *extent, *tile.constants(peeled), index, threads=tile.threads)
        return

    tile = wide_tile(itemsize)
    segment = segment_length(device, rows, width, tile.columns)
    programs, partials = rows * cdiv(width, segment), None
    sizes = integer(width, x.vector), integer(segment, x.vector), tile.columns
    if segment < width:
        partials = plan.allocate(compute, (programs, 2))
        plan.launch(segment_moments, programs, source, partials, *sizes, index, threads=tile.threads)
    plan.launch(wide_row_norm, programs, *shared, partials, *sizes, MAX_SEGMENTS, index, threads=tile.threads)
