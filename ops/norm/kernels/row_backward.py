"""Backward pass of the row norms.

With n = (x - mean) * rstd, the upstream gradient g and h = g * weight:

    d_x      = (h - mean(h) - n * mean(h * n)) * rstd     (means along the row)
    d_weight = sum(g * n),  d_bias = sum(g)               (sums down the columns)

In the code, `grad_sum` is the sum or mean of h, and `grad_dot` that of h * n. RMS norm has no mean, and no `grad_sum`.

One pass gives all three. A few long-lived programs each keep partial sums of the columns in registers. Rows too wide
for that are split among programs, which swap the two sums along each row (wide_row_backward.py), or get them from a
first pass (split_row_backward.py).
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
    Subtile,
    can_stage,
    column_subtiles,
    first_row,
    is_columnar,
    is_flat,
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
from .backward_inputs import BackwardInputs
from .split_row_backward import sum_gradients
from .wide_row_backward import wide_row_gradients


@jit
def row_norm_backward(
    inputs: tl.tuple,
    bias: tl.tuple,
    epilogue: tl.tuple,
    EPILOGUE: tl.constexpr,
    row_sums: tl.tensor,
    d_x: tl.tuple,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    per_column: tl.tensor,
    TILE: tl.tuple,
    SPLIT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """With SPLIT, a program keeps to one tile's width of the columns, and `row_sums` come from the first pass."""
    COMPUTE: tl.constexpr = per_column.dtype
    PEEL: tl.constexpr = TILE.peel
    splits = tl.cdiv(width, TILE.columns) if SPLIT else 1
    program = tl.program_id(0).to(INDEX) // splits
    step = tl.num_programs(0).to(INDEX) // splits * TILE.rows
    offset = tl.program_id(0).to(INDEX) % splits * TILE.columns if SPLIT else 0
    if SPLIT:
        column = offset + tl.arange(0, TILE.columns)[None, :]
        subtiles = (Subtile(column, column < width),)
    else:
        subtiles = column_subtiles(program, width, TILE.columns, TILE.subtiles, PEEL)
    if inputs.weight is not None:
        weights = [load_vector(inputs.weight, subtile.column, subtile.mask, COMPUTE) for subtile in subtiles]
    if bias is not None:
        biases = [load_vector(bias, subtile.column, subtile.mask, COMPUTE) for subtile in subtiles]
    d_weight = [tl.zeros((TILE.rows, subtile.column.shape[1]), COMPUTE) for subtile in subtiles]
    d_bias = [tl.zeros((TILE.rows, subtile.column.shape[1]), COMPUTE) for subtile in subtiles]
    start, spread = first_row(program, TILE.rows, PEEL), tl.arange(0, TILE.rows)[:, None] * PEEL
    grad_remainder = load_remainder(inputs.grad, start + spread, rows, subtiles, PEEL)
    x_remainder = load_remainder(inputs.x, start + spread, rows, subtiles, PEEL)

    for first in tl.range(start, rows, step, num_stages=TILE.stages):
        row = first + spread
        live = row < rows
        g = load_subtiles(inputs.grad, grad_remainder, row, live, subtiles, PEEL, COMPUTE)
        n = load_subtiles(inputs.x, x_remainder, row, live, subtiles, PEEL, COMPUTE)
        grad_remainder = load_remainder(inputs.grad, row + step, rows, subtiles, PEEL)
        x_remainder = load_remainder(inputs.x, row + step, rows, subtiles, PEEL)
        if inputs.means is not None:
            mean = load_vector(inputs.means, row, live, COMPUTE)
            n = [value - mean for value in n]
        rstd = load_vector(inputs.rstds, row, live, COMPUTE)
        n = [value * rstd for value in n]
        if EPILOGUE is not None:
            y = n if inputs.weight is None else [n[i] * weights[i] for i in TILE.subtiles]
            y = y if bias is None else [y[i] + biases[i] for i in TILE.subtiles]
            columns, masks = [subtile.column for subtile in subtiles], [subtile.mask for subtile in subtiles]
            g = [
                EPILOGUE(epilogue, g[i], y[i], row, live, offset + i * TILE.columns, columns[i], masks[i])
                for i in TILE.subtiles
            ]
        if weight_partials is not None:
            d_weight = [d_weight[i] + g[i] * n[i] for i in TILE.subtiles]
        if bias_partials is not None:
            d_bias = [d_bias[i] + g[i] for i in TILE.subtiles]
        if d_x is not None:
            if inputs.weight is not None:
                g = [g[i] * weights[i] for i in TILE.subtiles]
            if SPLIT:
                grad_dot = tl.load(row_sums + 2 * row + 1, live, 0)
            else:
                grad_dot = row_sum([g[i] * n[i] for i in TILE.subtiles])
            grad_dot *= per_column
            if inputs.means is not None:
                grad_sum = (tl.load(row_sums + 2 * row, live, 0) if SPLIT else row_sum(g)) * per_column
                g = [value - grad_sum for value in g]
            for i in tl.static_range(len(subtiles)):
                store_subtile(d_x, (g[i] - n[i] * grad_dot) * rstd, row, live, subtiles, i, PEEL)

    if weight_partials is not None:
        store_partials(weight_partials + program * width, d_weight, subtiles)
    if bias_partials is not None:
        store_partials(bias_partials + program * width, d_bias, subtiles)


@cached
def backward_tile(device: Device, width: int, itemsize: int, peeled: int, has_epilogue: bool) -> RowTile:
    """A tile narrower than `width` means that rows do not fit in registers. An epilogue's tensors take half."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    vectors, column_bytes = (2, 3 * itemsize) if has_epilogue else (4, 2 * itemsize)
    if width > (12288 if itemsize == 2 and peeled == 1 and not has_epilogue else 8192 * vectors // max(4, itemsize)):
        return RowTile(vectors // 2, 128 * vector, 128).prefetching(device, 8 // vectors, 128 * vector, column_bytes)
    if columns <= 128:
        tile = RowTile(128 * vectors * vector // columns, columns, 256)
    else:
        most = 512 if 6144 < width <= 8192 and peeled == 1 else 256 if width > 1024 * vectors else 128
        # No more threads than vectors in a row, or the compiler moves every tile into the layout of the weights.
        threads = min(most, columns // vector)
        tile = spanning(max(1, vectors * vector * min(128, threads) // columns), width, threads, vector)
    # Each further program adds its partial sums to the traffic.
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
    epilogue: Epilogue = NO_EPILOGUE,
    bias: Tensor | None = None,
) -> None:
    """Fill whichever of the outputs are given.

    An epilogue's function takes (its arguments, g, y, row, live, first column, columns, mask), and returns the gradient
    of the norm's own result y. Only y needs the `bias`. It is None in a first pass, which must write nothing.
    """
    device, compute, has_epilogue = plan.device, compute_type(x.dtype), epilogue is not NO_EPILOGUE
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    peeled = 1 if has_epilogue else peel_of(width, [x, grad, d_x or x])
    tile = backward_tile(
        device, max(width, epilogue.least_width), max(x.dtype.itemsize, grad.dtype.itemsize), peeled, has_epilogue
    )
    if d_x and is_columnar(d_x, axis) and width <= 1024:
        tile = columnar_tile(width, x.dtype.itemsize)
    splits = cdiv(width, tile.columns * tile.subtiles)
    peeled = peeled if splits == 1 else 1
    if d_x and needs_staging(x, axis, tile.rows) and can_stage(x, d_x):
        x = staged(plan, x, d_x)
    elif d_x and needs_staging(grad, axis, tile.rows) and can_stage(grad, d_x):
        grad = staged(plan, grad, d_x)
    index = index_type(grad, x, means or x, rstds, weight or x, bias or x, *epilogue.tensors)
    inputs = BackwardInputs(
        as_matrix(grad, axis), as_matrix(x, axis), as_vector(weight), as_vector(means), as_vector(rstds)
    )

    in_vectors = width % x.vector == 0 and all([is_flat(one) and one.aligned for one in (x, grad, d_x or x)])
    is_wide = in_vectors and not has_epilogue and (splits > 1 or width > 8192)
    if is_wide and d_x and wide_row_gradients(plan, inputs, axis, rows, width, d_x, (d_weight, d_bias), index):
        return
    row_sums = None
    if splits > 1 and d_x:
        row_sums = sum_gradients(plan, inputs, rows, width, index, epilogue)
        if row_sums.shape[1] > 1:
            row_sums = reduce_dims(plan, row_sums, [1], False, compute)

    outputs = [out for out in (d_weight, d_bias) if out]
    filling = max(1, tile.programs(device, rows * splits, peeled) // splits)
    programs = partial_sum_programs(x, filling, cdiv(rows, tile.rows), outputs, peeled)
    partials = allocate_partials(plan, programs, outputs)
    plan.launch(
        row_norm_backward,
        programs * splits,
        inputs=inputs,
        bias=as_vector(bias),
        epilogue=epilogue.arguments,
        EPILOGUE=epilogue.function,
        row_sums=row_sums,
        d_x=d_x and as_matrix(d_x, axis),
        weight_partials=d_weight and partials[0],
        bias_partials=d_bias and partials[-1],
        rows=row_count(rows, x.vector, is_columnar(x, axis) or is_columnar(grad, axis)),
        width=integer(width, x.vector),
        per_column=real(1 / width, compute),
        TILE=tile.constants(peeled),
        SPLIT=splits > 1,
        INDEX=index,
        threads=tile.threads,
        # With one column, h - mean(h) must be zero, not the rounding error of h that a fused product would leave.
        fuse_multiply_add=width > 1,
    )
    sum_partials(plan, partials, outputs)
