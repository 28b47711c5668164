"""Forward pass of the row norms, y = (x - mean) * rstd * weight + bias, with a weight and bias for each column."""

from __future__ import annotations

import math

from ...core.addressing import as_matrix, as_vector, cdiv, index_type, power_of_two
from ...core.dtypes import compute_type
from ...core.language import jit, tl
from ...core.plan import VECTOR_BYTES, Device, Number, Plan, ScalarArgument, Tensor, cached, integer, real
from ...engines.moments import Statistics, record, standardise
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
    spanning,
    staged,
    store_subtile,
)
from .split_forward import normalise_split_rows


@jit
def row_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    epilogue: tl.tuple,
    EPILOGUE: tl.constexpr,
    rows: tl.tensor,
    width: tl.tensor,
    per_column: tl.tensor,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = eps.dtype
    PEEL: tl.constexpr = TILE.peel
    CENTRE: tl.constexpr = statistics.means is not None
    REFINE: tl.constexpr = x[0].dtype.element_ty == COMPUTE
    # A program that loops keeps the parameters in registers. One that does not has better uses for those.
    KEEP: tl.constexpr = TILE.stages > 1
    program, step = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX) * TILE.rows
    subtiles = column_subtiles(program, width, TILE.columns, TILE.subtiles, PEEL)
    if KEEP and weight is not None:
        weights = [load_vector(weight, subtile.column, subtile.mask, COMPUTE) for subtile in subtiles]
    if KEEP and bias is not None:
        biases = [load_vector(bias, subtile.column, subtile.mask, COMPUTE) for subtile in subtiles]
    start, spread = first_row(program, TILE.rows, PEEL), tl.arange(0, TILE.rows)[:, None] * PEEL
    remainder = load_remainder(x, start + spread, rows, subtiles, PEEL)

    for first in tl.range(start, rows, step, num_stages=TILE.stages):
        row = first + spread
        live = row < rows
        values = load_subtiles(x, remainder, row, live, subtiles, PEEL, COMPUTE)
        remainder = load_remainder(x, row + step, rows, subtiles, PEEL)
        if EPILOGUE is not None:
            factors = [
                EPILOGUE(epilogue, row, live, i * TILE.columns, subtiles[i].column, subtiles[i].mask, COMPUTE)
                for i in TILE.subtiles
            ]
        masks = [subtile.mask for subtile in subtiles]
        values, mean, variance, rstd = standardise(values, masks, width, per_column, eps, TILE.subtiles, CENTRE, REFINE)
        for i in tl.static_range(len(subtiles)):
            value = values[i]
            if weight is not None:
                value *= weights[i] if KEEP else load_vector(weight, subtiles[i].column, subtiles[i].mask, COMPUTE)
            if bias is not None:
                value += biases[i] if KEEP else load_vector(bias, subtiles[i].column, subtiles[i].mask, COMPUTE)
            if EPILOGUE is not None:
                value *= factors[i]
            store_subtile(y, value, row, live, subtiles, i, PEEL)
        record(statistics, row, live, mean, variance, rstd)


@cached
def forward_tile(
    device: Device, width: int, itemsize: int, peeled: int, columnar: bool, has_epilogue: bool
) -> RowTile | None:
    """None if a row does not fit in registers. Few threads with many elements each repeat the least work a row."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    if columns * max(4, itemsize) > (65536 if has_epilogue or peeled > 1 else 131072) or width * itemsize > 65536:
        return None
    if columnar and columns <= 1024:
        rows = max(SECTOR_BYTES // itemsize, 2048 // columns)
        return RowTile(rows, columns, max(32, rows * columns // (8 * vector)))
    if 64 < width <= 96 and width % vector == 0 and not has_epilogue:
        return RowTile(512 * vector // columns, columns // 4, 128, subtiles=3)  # no idle lanes
    if columns <= 128:
        # With more threads than columns, the compiler loads the parameters in the layout of the rows.
        return RowTile(512 * vector // columns, columns, 256)
    least, vectors = (32, 2 if has_epilogue else 4) if itemsize == 2 else (min(128, columns // vector), 2)
    threads = min(512, max(least, power_of_two(cdiv(width, (3 if has_epilogue else 6) * vector))))
    tile = spanning(max(1, vectors * vector * threads // columns), width, threads, vector)
    if has_epilogue and itemsize == 2 and 768 < width <= 4096 and width % vector == 0:
        # Drawing the mask takes long enough to leave the memory idle, unless other loads are under way.
        return tile._replace(rows=2) if width <= 1024 else tile.prefetching(device, 512 // threads, width, 2 * itemsize)
    if has_epilogue and itemsize == 4 and 512 < width < 1024:
        return RowTile(2, columns, 128)
    if peeled > 1 or (24576 < width * itemsize <= 32768 and not has_epilogue):
        # Unaligned parameters are slow to load, and a program this large is alone on its multiprocessor.
        return tile.prefetching(device, max(1, 256 // threads), width, itemsize)
    return tile


def normalise_rows(
    plan: Plan,
    x: Tensor,
    axis: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: ScalarArgument | Number,
    means: Tensor | None,
    rstds: Tensor,
    y: Tensor,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """Normalise over the dimensions from `axis` on, about zero if there are no `means`. The statistics are contiguous.

    An epilogue's function takes (its arguments, row, live, first column, columns, mask, COMPUTE), and returns the
    factor by which to multiply y.
    """
    device, has_epilogue = plan.device, epilogue is not NO_EPILOGUE
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    peeled = 1 if has_epilogue else peel_of(width, [x, y])
    columnar = is_columnar(x, axis)
    tile = forward_tile(device, max(width, epilogue.least_width), x.dtype.itemsize, peeled, columnar, has_epilogue)
    if needs_staging(x, axis, tile.rows if tile else 1) and can_stage(x, y):
        x, columnar = staged(plan, x, y), False  # the copy is contiguous
    index = index_type(x, weight or x, bias or x, *epilogue.tensors)
    statistics = Statistics(means, rstds)
    if tile is None:
        normalise_split_rows(
            plan,
            x=as_matrix(x, axis),
            y=as_matrix(y, axis),
            weight=as_vector(weight),
            bias=as_vector(bias),
            statistics=statistics,
            eps=eps,
            rows=rows,
            width=width,
            index=index,
            epilogue=epilogue,
        )
        return
    plan.launch(
        row_norm,
        min(tile.programs(device, rows, peeled), max(peeled, device.max_programs // peeled * peeled)),
        x=as_matrix(x, axis),
        y=as_matrix(y, axis),
        weight=as_vector(weight),
        bias=as_vector(bias),
        statistics=statistics,
        eps=eps,
        epilogue=epilogue.arguments,
        EPILOGUE=epilogue.function,
        rows=row_count(rows, x.vector, columnar),
        width=integer(width, x.vector),
        per_column=real(1 / width, compute_type(x.dtype)),
        TILE=tile.constants(peeled),
        INDEX=index,
        threads=tile.threads,
    )
