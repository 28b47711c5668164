"""Backward pass of the row norms.

With n = (x - mean) * rstd, the upstream gradient g and h = g * weight:

    d_x      = (h - mean(h) - n * mean(h * n)) * rstd     (means along the row)
    d_weight = sum(g * n),  d_bias = sum(g)               (sums down the columns)

One pass gives all three. A few long-lived programs each keep their share of the column sums in registers, and a
small second launch adds the shares. Rows too wide for that are taken in blocks of columns, after a first pass that
finds the two row means.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .addressing import cdiv, index_type, offsets, power_of_two
from .dtypes import HALVES, compute_type, convert
from .language import jit, tl
from .plan import VECTOR_BYTES, Device, Plan, Tensor, integer, real, remembered
from .reduction import MAX_CHAIN, reduce_dims, scratch_limit
from .row_norm_forward import segment_length, wide_tile
from .rows import (
    RowTile,
    as_matrix,
    as_vector,
    column_parts,
    first_row,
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


@jit
def store_shares(shares: tl.tensor, sums: tl.tuple, parts: tl.tuple) -> None:
    for i in tl.static_range(len(parts)):
        total = convert(tl.sum(sums[i], 0, keep_dims=True), shares.dtype.element_ty)
        tl.store(shares + parts[i][0], total, parts[i][1])


@jit
def row_norm_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    row_sums: tl.tensor,
    d_x: tl.tuple,
    weight_shares: tl.tensor,
    bias_shares: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    per_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.tuple,
    PEEL: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = per_column.dtype
    blocks = tl.cdiv(width, COLUMNS) if WIDE else 1
    program = tl.program_id(0).to(INDEX) // blocks
    step = tl.num_programs(0).to(INDEX) // blocks * ROWS
    if WIDE:
        column = tl.program_id(0).to(INDEX) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        parts = ((column, column < width),)
    else:
        parts = column_parts(program, width, COLUMNS, PARTS, PEEL)
    if weight is not None:
        weights = [load_vector(weight, part[0], part[1], COMPUTE) for part in parts]
    d_weight = [tl.zeros((ROWS, part[0].shape[1]), COMPUTE) for part in parts]
    d_bias = [tl.zeros((ROWS, part[0].shape[1]), COMPUTE) for part in parts]
    start, spread = first_row(program, ROWS, PEEL), tl.arange(0, ROWS)[:, None] * PEEL
    grad_edge = load_edge(grad, start + spread, rows, parts, PEEL)
    x_edge = load_edge(x, start + spread, rows, parts, PEEL)

    for first in tl.range(start, rows, step, num_stages=STAGES):
        row = first + spread
        live = row < rows
        g = load_parts(grad, grad_edge, row, live, parts, PEEL, COMPUTE)
        n = load_parts(x, x_edge, row, live, parts, PEEL, COMPUTE)
        grad_edge = load_edge(grad, row + step, rows, parts, PEEL)
        x_edge = load_edge(x, row + step, rows, parts, PEEL)
        mean, rstd = load_vector(means, row, live, COMPUTE), load_vector(rstds, row, live, COMPUTE)
        n = [(value - mean) * rstd for value in n]
        if weight_shares is not None:
            d_weight = [d_weight[i] + g[i] * n[i] for i in PARTS]
        if bias_shares is not None:
            d_bias = [d_bias[i] + g[i] for i in PARTS]
        if d_x is not None:
            if weight is not None:
                g = [g[i] * weights[i] for i in PARTS]
            if WIDE:
                level, slope = tl.load(row_sums + 2 * row, live, 0), tl.load(row_sums + 2 * row + 1, live, 0)
            else:
                level, slope = row_sum(g), row_sum([g[i] * n[i] for i in PARTS])
            level, slope = level * per_column, slope * per_column
            for i in tl.static_range(len(parts)):
                store_part(d_x, (g[i] - level - n[i] * slope) * rstd, row, live, parts, i, PEEL)

    if weight_shares is not None:
        store_shares(weight_shares + program * width, d_weight, parts)
    if bias_shares is not None:
        store_shares(bias_shares + program * width, d_bias, parts)


@jit
def wide_row_sums(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    sums: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """sum(h) and sum(h * n) over each segment of each row."""
    COMPUTE: tl.constexpr = sums.dtype.element_ty
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    segments = tl.cdiv(width, segment)
    row, start = program // segments, program % segments * segment
    mean, rstd = load_vector(means, row, row >= 0, COMPUTE), load_vector(rstds, row, row >= 0, COMPUTE)
    level = tl.zeros((COLUMNS,), COMPUTE)
    slope = tl.zeros((COLUMNS,), COMPUTE)
    for first in range(start, tl.minimum(start + segment, width), COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        h = tl.load(grad[0] + offsets(grad, (row, column)), column < width, 0).to(COMPUTE)
        n = (tl.load(x[0] + offsets(x, (row, column)), column < width, 0).to(COMPUTE) - mean) * rstd
        if weight is not None:
            h *= load_vector(weight, column, column < width, COMPUTE)
        level += h
        slope += h * n
    tl.store(sums + 2 * program, tl.sum(level))
    tl.store(sums + 2 * program + 1, tl.sum(slope))


@jit
def add_shares(
    shares: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHICH: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """Column sums of several matrices in one launch."""
    column = tl.program_id(0).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    totals = [tl.zeros((COUNT, COLUMNS), matrix.dtype.element_ty) for matrix in shares]
    for first in range(0, count, COUNT):
        row = first + tl.arange(0, COUNT)[:, None].to(INDEX)
        live = (row < count) & (column < width)
        totals = [totals[i] + tl.load(shares[i] + (row * width + column), live, 0) for i in WHICH]
    for i in tl.static_range(len(outputs)):
        store_shares(outputs[i], (totals[i],), ((column, column < width),))


@remembered
def backward_tile(device: Device, width: int, itemsize: int, peeled: int) -> RowTile:
    """A tile narrower than `width` means that rows do not fit in registers."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    if width > (12288 if itemsize == 2 and peeled == 1 else 32768 // max(4, itemsize)):
        return RowTile(2, 128 * vector, 128).prefetching(device, 2, 128 * vector, 2 * itemsize)
    if columns <= 128:
        tile = RowTile(512 * vector // columns, columns, 256)
    else:
        # No more threads than vectors in a row, or the compiler moves every tile into the layout of the weights.
        threads = min(512 if 6144 < width <= 8192 and peeled == 1 else 256 if width > 4096 else 128, columns // vector)
        tile = spanning(max(1, 4 * vector * min(128, threads) // columns), width, threads, vector)
    # Each further program adds its share of the column sums to the traffic.
    resident = max(1, 256 // tile.threads) if width * itemsize < 4096 or peeled > 1 else 1
    return tile.prefetching(device, resident, width, 2 * itemsize)


@remembered
def shares_tile(device: Device, width: int) -> RowTile:
    """About one program for each multiprocessor, with most of its shares in one load."""
    columns = min(1024, max(8, power_of_two(cdiv(width, device.multiprocessors))))
    return RowTile(min(256, 4096 // columns), columns, 256)


def row_norm_gradients(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    axis: int,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    """Fill whichever of the contiguous outputs are given."""
    device, itemsize, compute = plan.device, x.dtype.itemsize, compute_type(x.dtype)
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    peeled = peel_of(width, [x, grad])
    tile = backward_tile(device, width, itemsize, peeled)
    blocks = cdiv(width, tile.columns * tile.parts)
    if d_x and needs_staging(x, axis, tile.rows):
        x = staged(plan, x, d_x)
    elif d_x and needs_staging(grad, axis, tile.rows):
        grad = staged(plan, grad, d_x)
    peeled = peeled if blocks == 1 else 1
    index = index_type(grad, x, means, rstds, weight or x)
    inputs = as_matrix(grad, axis), as_matrix(x, axis), as_vector(weight), as_vector(means), as_vector(rstds)

    row_sums = None
    if blocks > 1 and d_x:
        wide = wide_tile(itemsize)
        segment = segment_length(device, rows, width, wide.columns)
        row_sums = plan.allocate(compute, (rows, cdiv(width, segment), 2))
        extent = integer(width, x.vector), integer(segment, x.vector), wide.columns, index
        plan.launch(wide_row_sums, row_sums.numel // 2, *inputs, row_sums, *extent, threads=wide.threads)
        if segment < width:
            row_sums = reduce_dims(plan, row_sums, [1], False, compute)

    outputs = [out for out in (d_weight, d_bias) if out]
    programs = sharing_programs(plan, tile, x, rows, width, peeled, outputs)
    shares = allocate_shares(plan, programs, outputs)
    plan.launch(
        row_norm_backward,
        programs * blocks,
        *inputs,
        row_sums,
        d_x and as_matrix(d_x, axis),
        d_weight and shares[0],
        d_bias and shares[-1],
        row_count(rows, axis, x, grad),
        integer(width, x.vector),
        real(1 / width, compute),
        *tile.constants(peeled),
        blocks > 1,
        index,
        threads=tile.threads,
        # With one column, h - mean(h) must be zero, not the rounding error of h that a fused product would leave.
        fuse_multiply_add=width > 1,
    )
    sum_shares(plan, shares, outputs)


def sharing_programs(
    plan: Plan, tile: RowTile, x: Tensor, rows: int, width: int, peeled: int, outputs: Sequence[Tensor]
) -> int:
    """How many programs share each block of columns: enough to fill the device and to keep the sums accurate."""
    blocks = cdiv(width, tile.columns * tile.parts)
    programs = max(1, tile.programs(plan.device, rows * blocks, peeled) // blocks)
    if outputs:
        chain = MAX_CHAIN * (256 if outputs[0].dtype in HALVES else 2)
        share_bytes = len(outputs) * width * compute_type(x.dtype).itemsize
        waves = cdiv(rows, programs * tile.rows * chain)
        programs = min(programs * waves, scratch_limit(x) // share_bytes)
    return max(peeled, programs - programs % peeled)


def allocate_shares(plan: Plan, programs: int, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where the programs put their shares of each output. A single program writes the outputs themselves."""
    if programs == 1 or not outputs:
        return outputs
    width = outputs[0].numel
    size = cdiv(programs * width, 4) * 4
    scratch = plan.allocate(compute_type(outputs[0].dtype), (len(outputs) * size,))
    return [scratch.view((programs, width), (width, 1), i * size) for i in range(len(outputs))]


def sum_shares(plan: Plan, shares: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if shares is not outputs:
        count, width = shares[0].shape
        tile = shares_tile(plan.device, width)
        extent = integer(count), integer(width, shares[0].vector), tile.rows, tile.columns
        constants = tuple(range(len(outputs))), index_type(shares[0])
        programs = cdiv(width, tile.columns)
        plan.launch(add_shares, programs, tuple(shares), tuple(outputs), *extent, *constants, threads=tile.threads)
