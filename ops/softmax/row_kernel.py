"""Softmax and its kin on rows that fit in registers, and the choice between that and streaming them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.addressing import cdiv, index_type, power_of_two
from ..core.dtypes import HALVES, compute_type
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Plan, Tensor, cached
from ..engines.row_view import Matrices
from ..engines.rows import (
    RowTile,
    column_subtiles,
    first_row,
    load_remainder,
    load_subtiles,
    row_sum,
    spanning,
    store_subtile,
)
from .split_kernel import stream_rows
from .terms import record_row, result, term, weighted


@jit
def _max_of_rows(values: tl.tuple, PEEL: tl.constexpr) -> tl.tensor:
    alike = values[0]
    for i in tl.static_range(1, len(values) - (PEEL > 1)):
        alike = tl.maximum(alike, values[i])
    row_max = tl.max(alike, 1, keep_dims=True)
    if PEEL > 1:
        row_max = tl.maximum(row_max, tl.max(values[len(values) - 1], 1, keep_dims=True))
    return row_max


@jit
def row_softmax(
    x: tl.tuple,
    saved: tl.tuple,
    out: tl.tuple,
    loss: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUBTILES: tl.tuple,
    PEEL: tl.constexpr,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    subtiles = column_subtiles(program, width, COLUMNS, SUBTILES, PEEL)
    row = first_row(program, ROWS, PEEL) + tl.arange(0, ROWS)[:, None] * PEEL
    live = row < rows
    values = load_subtiles(x, load_remainder(x, row, rows, subtiles, PEEL), row, live, subtiles, PEEL, COMPUTE)
    outputs, row_max = values, 0
    if saved is not None:
        outputs = load_subtiles(
            saved, load_remainder(saved, row, rows, subtiles, PEEL), row, live, subtiles, PEEL, COMPUTE
        )
    if not MODE[0]:
        values = [tl.where(subtiles[i][1], values[i], -float("inf")) for i in SUBTILES]
        row_max = _max_of_rows(values, PEEL)
    total = row_sum([term(values[i], outputs[i], row_max, MODE) for i in SUBTILES])
    results = [result(values[i], outputs[i], row_max, total, MODE) for i in SUBTILES]
    if out is not None:
        for i in tl.static_range(len(SUBTILES)):
            store_subtile(out, results[i], row, live, subtiles, i, PEEL)
    record_row(loss, row, live, row_max, total)
    if loss[2] is not None:
        tl.store(
            loss[2] + row, row_sum([weighted(loss, results[i], subtiles[i][0], subtiles[i][1]) for i in SUBTILES]), live
        )


@cached
def softmax_tile(width: int, itemsize: int, operands: int, peeled: int, run: int, small: bool) -> RowTile | None:
    """None if the rows do not fit in registers. The arguments are as in `Matrices`."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    if run > 1 and width <= 16 and not small:
        # A subtile for each column gives each thread whole rows, and nothing is summed across threads.
        return RowTile(128 * min(vector, 32 // columns), 1, 128, width)
    if run > 1:
        rows = max(min(run, 64 // itemsize), 2048 // columns)
        return RowTile(rows, columns, max(128, rows * columns // 32)) if rows * columns * operands <= 16384 else None
    if width * max(4, itemsize) * operands > 65536:
        return None
    if small:
        # Attention's rows grow by one with each token. Steps of 4 bound the compilations that this causes.
        columns = max(16, columns if columns.bit_length() % 2 else 2 * columns)
        return RowTile(max(1, 256 // columns), columns, min(512, max(64, columns // 8)))
    if width % vector and peeled == 1 and 16 < width <= 256:
        # Without vector loads a row would spread over many threads, and summing across threads takes the time.
        lanes = 8 if width <= 32 else 16 if width <= 128 else 32
        subtiles = cdiv(width, lanes)
        return RowTile(128 // lanes * (2 if subtiles <= 4 else 1), lanes, 128, subtiles)
    threads = min(512, max(64, power_of_two(cdiv(width, 3 * vector))))
    return spanning(max(1, 2 * vector * threads // columns), width, threads, vector)


def softmax_rows(
    plan: Plan,
    x: Tensor,
    saved: Tensor | None,
    out: Tensor | None,
    dim: int,
    log: bool,
    loss: Sequence[Any] = (None, None, False, None),
) -> Tensor | None:
    """One pass along `dim`: the backward one if the forward result is `saved`.

    `loss` is (max, log(total), whether to sum the results, class weights). Those sums are returned, as (splits, rows).
    """
    saved_is_read = saved is not None
    matrices = Matrices.along(dim, x, saved, out)
    device, rows, width, peeled = plan.device, matrices.rows, matrices.width, matrices.peeled
    compute = compute_type(x.dtype)
    mode = saved_is_read, log, (out or x).dtype in HALVES
    index = index_type(*matrices.tensors)
    tile = softmax_tile(width, x.dtype.itemsize, 1 + saved_is_read, peeled, matrices.run, matrices.small)
    if tile is None:
        return stream_rows(plan, matrices, loss, mode, index)
    sums = plan.allocate(compute, (1, rows)) if loss[2] else None
    if (programs := tile.programs(device, rows, peeled)) > device.max_programs:
        tall = device.coarsened(
            tile.rows, tile.columns * tile.subtiles, lambda side: cdiv(rows, side * peeled) * peeled
        )
        tile = tile._replace(rows=tall)
        programs = tile.programs(device, rows, peeled)
    plan.launch(
        row_softmax,
        programs,
        *(*matrices.operands, (loss[0], loss[1], sums, loss[3]), *matrices.extent),
        *(*tile.constants(peeled)[:4], mode, compute, index),
        threads=tile.threads,
    )
    return sums
