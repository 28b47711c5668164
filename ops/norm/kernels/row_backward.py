"""Backward pass of the row norms.

With n = (x - mean) * rstd, the upstream gradient g and h = g * weight:

    d_x      = (h - mean(h) - n * mean(h * n)) * rstd     (means along the row)
    d_weight = sum(g * n),  d_bias = sum(g)               (sums down the columns)

RMS norm has no mean, and so no mean(h).

One pass gives all three. A few long-lived programs each keep their share of the column sums in registers. Rows too wide
for that are taken in blocks of columns, after a first pass that finds the two row means.
"""

from __future__ import annotations

import math

from ...core.addressing import as_matrix, as_vector, cdiv, index_type, power_of_two
from ...core.dtypes import compute_type
from ...core.language import jit, tl
from ...core.plan import VECTOR_BYTES, Device, Plan, Tensor, cached, integer, real
from ...engines.partial_sums import allocate_partials, partial_sum_programs, store_partials, sum_partials
from ...engines.reduction import reduce_dims
from ...engines.rows import (
    NO_EPILOGUE,
    SECTOR_BYTES,
    Epilogue,
    RowTile,
    can_stage,
    column_subtiles,
    first_row,
    is_columnar,
    load_remainder,
    load_subtiles,
    load_vector,
    needs_staging,
    peel_of,
    row_count,
    row_sum,
    spanning,
    staged,
    store_subtile,
)
from .split_row_backward import sum_gradients


@jit
def row_norm_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    bias: tl.tuple,
    gate: tl.tuple,
    GATE: tl.constexpr,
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
    offset = tl.program_id(0).to(INDEX) % blocks * COLUMNS if WIDE else 0
    if WIDE:
        column = offset + tl.arange(0, COLUMNS)[None, :]
        parts = ((column, column < width),)
    else:
        parts = column_subtiles(program, width, COLUMNS, PARTS, PEEL)
    if weight is not None:
        weights = [load_vector(weight, part[0], part[1], COMPUTE) for part in parts]
    if bias is not None:
        biases = [load_vector(bias, part[0], part[1], COMPUTE) for part in parts]
    d_weight = [tl.zeros((ROWS, part[0].shape[1]), COMPUTE) for part in parts]
    d_bias = [tl.zeros((ROWS, part[0].shape[1]), COMPUTE) for part in parts]
    start, spread = first_row(program, ROWS, PEEL), tl.arange(0, ROWS)[:, None] * PEEL
    grad_edge = load_remainder(grad, start + spread, rows, parts, PEEL)
    x_edge = load_remainder(x, start + spread, rows, parts, PEEL)

    for first in tl.range(start, rows, step, num_stages=STAGES):
        row = first + spread
        live = row < rows
        g = load_subtiles(grad, grad_edge, row, live, parts, PEEL, COMPUTE)
        n = load_subtiles(x, x_edge, row, live, parts, PEEL, COMPUTE)
        grad_edge = load_remainder(grad, row + step, rows, parts, PEEL)
        x_edge = load_remainder(x, row + step, rows, parts, PEEL)
        if means is not None:
            mean = load_vector(means, row, live, COMPUTE)
            n = [value - mean for value in n]
        rstd = load_vector(rstds, row, live, COMPUTE)
        n = [value * rstd for value in n]
        if GATE is not None:
            y = n if weight is None else [n[i] * weights[i] for i in PARTS]
            y = y if bias is None else [y[i] + biases[i] for i in PARTS]
            g = [GATE(gate, g[i], y[i], row, live, offset + i * COLUMNS, parts[i][0], parts[i][1]) for i in PARTS]
        if weight_shares is not None:
            d_weight = [d_weight[i] + g[i] * n[i] for i in PARTS]
        if bias_shares is not None:
            d_bias = [d_bias[i] + g[i] for i in PARTS]
        if d_x is not None:
            if weight is not None:
                g = [g[i] * weights[i] for i in PARTS]
            slope = tl.load(row_sums + 2 * row + 1, live, 0) if WIDE else row_sum([g[i] * n[i] for i in PARTS])
            slope *= per_column
            if means is not None:
                level = (tl.load(row_sums + 2 * row, live, 0) if WIDE else row_sum(g)) * per_column
                g = [value - level for value in g]
            for i in tl.static_range(len(parts)):
                store_subtile(d_x, (g[i] - n[i] * slope) * rstd, row, live, parts, i, PEEL)

    if weight_shares is not None:
        store_partials(weight_shares + program * width, d_weight, parts)
    if bias_shares is not None:
        store_partials(bias_shares + program * width, d_bias, parts)


@cached
def backward_tile(device: Device, width: int, itemsize: int, peeled: int, gated: bool) -> RowTile:
    """A tile narrower than `width` means that rows do not fit in registers. A gate's tensors take half of those."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    vectors, column_bytes = (2, 3 * itemsize) if gated else (4, 2 * itemsize)
    if width > (12288 if itemsize == 2 and peeled == 1 and not gated else 8192 * vectors // max(4, itemsize)):
        return RowTile(vectors // 2, 128 * vector, 128).prefetching(device, 8 // vectors, 128 * vector, column_bytes)
    if columns <= 128:
        tile = RowTile(128 * vectors * vector // columns, columns, 256)
    else:
        most = 512 if 6144 < width <= 8192 and peeled == 1 else 256 if width > 1024 * vectors else 128
        # No more threads than vectors in a row, or the compiler moves every tile into the layout of the weights.
        threads = min(most, columns // vector)
        tile = spanning(max(1, vectors * vector * min(128, threads) // columns), width, threads, vector)
    # Each further program adds its share of the column sums to the traffic.
    resident = max(1, 1024 // vectors // tile.threads) if width * itemsize < 4096 or peeled > 1 else 1
    return tile.prefetching(device, resident, width, column_bytes)


def columnar_tile(width: int, itemsize: int) -> RowTile:
    """For a gradient that is contiguous down its columns: enough rows for whole sectors, or half ones if it is wide."""
    columns = power_of_two(width)
    rows = min(max(SECTOR_BYTES // itemsize, 2048 // columns), 8192 // columns)
    threads = max(128, rows * columns // 16)
    return RowTile(rows, columns, threads, resident=512 // threads)


def row_norm_gradients(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    axis: int,
    weight: Tensor | None,
    means: Tensor | None,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    gate: Epilogue = NO_EPILOGUE,
    bias: Tensor | None = None,
) -> None:
    """Fill whichever of the outputs are given.

    A gate's function takes (its arguments, g, y, row, live, first column, columns, mask), and returns the gradient of
    the norm's own result y. Only y needs the `bias`. It is None in a first pass, which must write nothing.
    """
    device, compute, gated = plan.device, compute_type(x.dtype), gate is not NO_EPILOGUE
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    peeled = 1 if gated else peel_of(width, [x, grad, d_x or x])
    tile = backward_tile(
        device, max(width, gate.least_width), max(x.dtype.itemsize, grad.dtype.itemsize), peeled, gated
    )
    if d_x and is_columnar(d_x, axis) and width <= 1024:
        tile = columnar_tile(width, x.dtype.itemsize)
    blocks = cdiv(width, tile.columns * tile.subtiles)
    peeled = peeled if blocks == 1 else 1
    if d_x and needs_staging(x, axis, tile.rows) and can_stage(x, d_x):
        x = staged(plan, x, d_x)
    elif d_x and needs_staging(grad, axis, tile.rows) and can_stage(grad, d_x):
        grad = staged(plan, grad, d_x)
    index = index_type(grad, x, means or x, rstds, weight or x, bias or x, *gate.tensors)
    inputs = as_matrix(grad, axis), as_matrix(x, axis), as_vector(weight), as_vector(means), as_vector(rstds)

    row_sums = None
    if blocks > 1 and d_x:
        row_sums = sum_gradients(plan, inputs, rows, width, index, gate)
        if row_sums.shape[1] > 1:
            row_sums = reduce_dims(plan, row_sums, [1], False, compute)

    outputs = [out for out in (d_weight, d_bias) if out]
    filling = max(1, tile.programs(device, rows * blocks, peeled) // blocks)
    programs = partial_sum_programs(x, filling, cdiv(rows, tile.rows), outputs, peeled)
    shares = allocate_partials(plan, programs, outputs)
    plan.launch(
        row_norm_backward,
        programs * blocks,
        *inputs,
        *(as_vector(bias), gate.arguments, gate.function, row_sums),
        *(d_x and as_matrix(d_x, axis), d_weight and shares[0], d_bias and shares[-1]),
        *(row_count(rows, axis, x, grad), integer(width, x.vector), real(1 / width, compute)),
        *(*tile.constants(peeled), blocks > 1, index),
        threads=tile.threads,
        # With one column, h - mean(h) must be zero, not the rounding error of h that a fused product would leave.
        fuse_multiply_add=width > 1,
    )
    sum_partials(plan, shares, outputs)
