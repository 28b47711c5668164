"""Softmax and its kin on rows that fit in registers, and the choice between that and streaming them."""

from __future__ import annotations

from ..core.addressing import cdiv, index_type, power_of_two
from ..core.dtypes import HALVES, compute_type
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Plan, Tensor, cached
from ..engines.row_view import Matrices
from ..engines.rows import (
    RowLayout,
    RowTile,
    column_subtiles,
    first_row,
    load_remainder,
    load_subtiles,
    row_sum,
    spanning,
    store_subtile,
)
from .column_kernel import LONG_COLUMN, map_long_columns
from .split_kernel import stream_rows
from .terms import NO_LOSS, LossOutputs, Mode, record_row, result, term, weighted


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
def _padded(values: tl.tensor, subtile: tl.tuple) -> tl.tensor:
    """-inf past the row's end, which adds nothing to the maximum or to the total."""
    _, mask = subtile
    return tl.where(mask, values, -float("inf"))


@jit
def _weighted(loss: tl.tuple, values: tl.tensor, subtile: tl.tuple) -> tl.tensor:
    column, mask = subtile
    return weighted(loss, values, column, mask)


@jit
def row_softmax(
    x: tl.tuple,
    saved: tl.tuple,
    out: tl.tuple,
    loss: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    TILE: tl.tuple,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each TILE, a `RowLayout`."""
    PEEL: tl.constexpr = TILE.peel
    program = tl.program_id(0).to(INDEX)
    subtiles = column_subtiles(program, width, TILE.columns, TILE.subtiles, PEEL)
    row = first_row(program, TILE.rows, PEEL) + tl.arange(0, TILE.rows)[:, None] * PEEL
    live = row < rows
    values = load_subtiles(x, load_remainder(x, row, rows, subtiles, PEEL), row, live, subtiles, PEEL, COMPUTE)
    outputs, row_max = values, 0
    if saved is not None:
        remainder = load_remainder(saved, row, rows, subtiles, PEEL)
        outputs = load_subtiles(saved, remainder, row, live, subtiles, PEEL, COMPUTE)
    if not MODE.backward:
        values = [_padded(values[i], subtiles[i]) for i in TILE.subtiles]
        row_max = _max_of_rows(values, PEEL)
    total = row_sum([term(values[i], outputs[i], row_max, MODE) for i in TILE.subtiles])
    results = [result(values[i], outputs[i], row_max, total, MODE) for i in TILE.subtiles]
    if out is not None:
        for i in tl.static_range(len(subtiles)):
            store_subtile(out, results[i], row, live, subtiles, i, PEEL)
    record_row(loss, row, live, row_max, total)
    if loss.sums is not None:
        tl.store(loss.sums + row, row_sum([_weighted(loss, results[i], subtiles[i]) for i in TILE.subtiles]), live)


@cached
def softmax_tile(
    width: int, itemsize: int, operands: int, peeled: int, run: int, small: bool, along_rows: bool
) -> RowTile | None:
    """None if the rows do not fit in registers. The input is contiguous `along_rows`; the rest is as in `Matrices`."""
    columns, vector = power_of_two(width), VECTOR_BYTES // itemsize
    # Odd rows of a channels_last image take no vector loads, and would each be spread over a whole warp.
    if run > 1 and width <= (32 if along_rows and width % vector else 16) and not small:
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


@cached
def _layout(tile: RowTile, peeled: int) -> RowLayout:
    return tile.constants(peeled)


_mode = cached(Mode)


def softmax_rows(
    plan: Plan,
    x: Tensor,
    saved: Tensor | None,
    out: Tensor | None,
    dim: int,
    log: bool,
    loss: LossOutputs = NO_LOSS,
    summed: bool = False,
) -> Tensor | None:
    """One pass along `dim`: the backward one if the forward result is `saved`.

    If the results are to be `summed`, this allocates and returns `loss.sums`, whose shape depends on the splits.
    """
    backward = saved is not None
    matrices = Matrices.along(dim, x, saved, out)
    device, rows, width, peeled = plan.device, matrices.rows, matrices.width, matrices.peeled
    compute = compute_type(x.dtype)
    mode = _mode(backward, log, (out or x).dtype in HALVES)
    index = index_type(*matrices.tensors)
    along_rows = matrices.tensors[0].strides[-1] == 1
    tile = softmax_tile(width, x.dtype.itemsize, 1 + backward, peeled, matrices.run, matrices.small, along_rows)
    if tile is None and matrices.run > 1 and width > LONG_COLUMN and loss is NO_LOSS and not summed:
        map_long_columns(plan, matrices, mode, index)
        return None
    if tile is None:
        return stream_rows(plan, matrices, loss, summed, mode, index)
    if summed:
        loss = loss._replace(sums=plan.allocate(compute, (1, rows)))
    if (programs := tile.programs(device, rows, peeled)) > device.max_programs:
        tall = device.coarsened(
            tile.rows, tile.columns * tile.subtiles, lambda side: cdiv(rows, side * peeled) * peeled
        )
        tile = tile._replace(rows=tall)
        programs = tile.programs(device, rows, peeled)
    x_matrix, saved_matrix, out_matrix = matrices.operands
    plan.launch(
        row_softmax,
        programs,
        x=x_matrix,
        saved=saved_matrix,
        out=out_matrix,
        loss=loss,
        rows=matrices.rows_argument,
        width=matrices.width_argument,
        TILE=_layout(tile, peeled),
        MODE=mode,
        COMPUTE=compute,
        INDEX=index,
        threads=tile.threads,
    )
    return loss.sums
