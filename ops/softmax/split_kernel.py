"""Softmax and its kin on rows too wide for registers. Each split of a row is read twice, once from cache.

This is online softmax: a chunk of a row is summed up by a pair, its maximum and the total of its terms about that
maximum. Maxima start at the lowest finite number, so that a chunk of -inf needs no special case. In a backward pass
they are all zero.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.addressing import cdiv
from ..core.dtypes import compute_type, convert
from ..core.language import jit, tl
from ..core.plan import Device, Plan, Tensor, cached, integer
from ..engines.combiners import decay, largest_finite
from ..engines.row_view import Matrices, body_pointers, row_bounds
from ..engines.split_rows import SplitTile, allocate_workspace, exchange, nothing_known
from .terms import LossOutputs, Mode, record_row, result, term, weighted

_WHOLE = 2**40
"""Steps in a split that is its whole row."""


class StreamLayout(NamedTuple):
    """What a program loads in one step."""

    rows: int
    lanes: int
    """Columns in a subtile."""
    subtiles: tuple[int, ...]
    """Their numbers. They share their lanes, and so share the work of rescaling to a new maximum."""
    slots: int
    """The most splits that a row can have."""
    peel: int


@jit
def _lowest(SHAPE: tl.tuple, BACKWARD: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.zeros(SHAPE, COMPUTE) if BACKWARD else -largest_finite(SHAPE, COMPUTE)


@jit
def _load(
    sources: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    PEEL: tl.constexpr,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """(value, saved), which add nothing to the total where masked."""
    x, saved = sources
    pointers = body_pointers(x, row, column, PEEL)
    value = tl.load(pointers, mask, 0 if MODE.backward else -float("inf"), eviction_policy=POLICY).to(COMPUTE)
    if MODE.backward:
        return value, tl.load(body_pointers(saved, row, column, PEEL), mask, 0, eviction_policy=POLICY).to(COMPUTE)
    else:
        return value, value


@jit
def _absorbed(maxima: tl.tensor, totals: tl.tensor, loaded: tl.tuple, MODE: tl.tuple) -> tl.tuple:
    """Each lane's pair, after these further elements."""
    if not MODE.backward:
        before = maxima
        for i in tl.static_range(len(loaded)):
            value, _ = loaded[i]
            maxima = tl.maximum(maxima, value)
        totals *= decay(before - maxima, MODE.half)
    value, saved = loaded[0]
    terms = term(value, saved, maxima, MODE)
    for i in tl.static_range(1, len(loaded)):
        value, saved = loaded[i]
        terms += term(value, saved, maxima, MODE)
    return maxima, totals + terms


@jit
def _pooled(maxima: tl.tensor, totals: tl.tensor, MODE: tl.tuple) -> tl.tuple:
    """The pair of each row, from those of its lanes. A single row's is two scalars, which any tile can use as is."""
    AXIS: tl.constexpr = 1 if len(totals.shape) == 2 and totals.shape[0] > 1 else None
    row_max = tl.zeros((), maxima.dtype)
    if not MODE.backward:
        row_max = tl.max(maxima, AXIS, keep_dims=AXIS is not None)
        totals *= decay(maxima - row_max, MODE.half)
    return row_max, tl.sum(totals, AXIS, keep_dims=AXIS is not None)


@jit
def _measured(
    sources: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TILE: tl.tuple,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """The pair of each row's columns from `start` to `stop`."""
    maxima = _lowest((TILE.rows, TILE.lanes), MODE.backward, COMPUTE)
    totals = tl.zeros((TILE.rows, TILE.lanes), COMPUTE)
    for first in range(start, stop, TILE.lanes * len(TILE.subtiles)):
        columns = [first + i * TILE.lanes + tl.arange(0, TILE.lanes)[None, :].to(row.dtype) for i in TILE.subtiles]
        loaded = [
            _load(sources, row, column, live & (column < stop), TILE.peel, MODE, COMPUTE, POLICY) for column in columns
        ]
        maxima, totals = _absorbed(maxima, totals, loaded, MODE)
    return _pooled(maxima, totals, MODE)


@jit
def _store(
    out: tl.tuple, row: tl.tensor, column: tl.tensor, values: tl.tensor, mask: tl.tensor, PEEL: tl.constexpr
) -> None:
    values = convert(values, out[0].dtype.element_ty)
    tl.store(body_pointers(out, row, column, PEEL), values, mask, eviction_policy="evict_first")


@jit
def split_softmax(
    x: tl.tuple,
    saved: tl.tuple,
    out: tl.tuple,
    loss: tl.tuple,
    workspace: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    TILE: tl.tuple,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each split, of this `length`, of a TILE's rows. With a `workspace` or PEEL, that is one row."""
    ROWS: tl.constexpr = TILE.rows
    PEEL: tl.constexpr = TILE.peel
    SUMS: tl.constexpr = loss.sums is not None
    AGAIN: tl.constexpr = out is not None or SUMS
    POLICY: tl.constexpr = "evict_last" if AGAIN else "evict_first"
    sources, splits = (x, saved), tl.cdiv(width, length).to(tl.int32)
    block, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows if ROWS > 1 else tl.full((1, 1), True, tl.int1)
    head, body, remainder, in_remainder = row_bounds(block, width, PEEL)
    if PEEL > 1:
        remainder_value, remainder_output = _load(sources, row, remainder, in_remainder, 1, MODE, COMPUTE, "")

    if workspace is None:
        row_max, total = _measured(sources, row, live, 0, body, TILE, MODE, COMPUTE, POLICY)
    else:
        split, known = own, nothing_known(workspace, splits, TILE.slots)
        while split < splits:
            skipped = split.to(INDEX) * length
            end = tl.minimum(skipped + length, body)
            split_max, split_total = _measured(sources, row, live, skipped, end, TILE, MODE, COMPUTE, POLICY)
            split, known = exchange(workspace, known, block, splits, own, split, split_max, split_total)
        max_bits, total_bits = known
        maxima = tl.where(tl.arange(0, TILE.slots) < splits, max_bits.to(COMPUTE, bitcast=True), -float("inf"))
        row_max, total = _pooled(maxima, total_bits.to(COMPUTE, bitcast=True), MODE)
    if PEEL > 1:
        # The remainder's first lane takes the body along.
        maxima = tl.full(remainder.shape, row_max, COMPUTE)
        totals = tl.where(tl.arange(0, 2 * PEEL)[None, :] == 0, total, 0)
        maxima, totals = _absorbed(maxima, totals, ((remainder_value, remainder_output),), MODE)
        row_max, total = _pooled(maxima, totals, MODE)
    record_row(loss, row, live & (own == 0), row_max, total)

    if AGAIN:
        COLUMNS: tl.constexpr = TILE.lanes * len(TILE.subtiles)
        start, sums = own.to(INDEX) * length, tl.zeros((ROWS, 1), COMPUTE)
        steps = tl.cdiv(tl.minimum(length, body - start), COLUMNS)
        for step in range(steps):
            # Backwards, since the end of the split was read last.
            column = start + (steps - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            value, output = _load(sources, row, column, live & (column < body), PEEL, MODE, COMPUTE, "evict_first")
            values = result(value, output, row_max, total, MODE)
            if out is not None:
                _store(out, row, column, values, live & (column < body), PEEL)
            if SUMS:
                sums += tl.sum(weighted(loss, values, head + column, column < body), 1, keep_dims=True)
        if PEEL > 1:
            in_remainder &= own == 0
            remainder_results = result(remainder_value, remainder_output, row_max, total, MODE)
            if out is not None:
                _store(out, row, remainder, remainder_results, in_remainder, 1)
            if SUMS:
                sums += tl.sum(weighted(loss, remainder_results, remainder, in_remainder), 1, keep_dims=True)
        if SUMS:
            tl.store(loss.sums + (own.to(INDEX) * rows + row), sums, live)


def stream_tile(device: Device, rows: int, width: int, itemsize: int, operands: int, again: bool) -> SplitTile:
    """Rows that are read `again` come in small splits, which keeps what is in flight within the cache."""
    if rows >= 2 * device.multiprocessors and operands == 1 and (not again or width * itemsize <= 2**16):
        return SplitTile(256, 16 // max(2, itemsize), _WHOLE)
    return SplitTile(128, 4 // operands, 2)


@cached
def _layout(device: Device, tile: SplitTile, rows: int, lanes: int, peeled: int) -> StreamLayout:
    return StreamLayout(rows, lanes, tuple(range(tile.vectors)), tile.slots(device), peeled)


def stream_rows(
    plan: Plan, matrices: Matrices, loss: LossOutputs, summed: bool, mode: Mode, index: torch.dtype
) -> Tensor | None:
    """As `softmax_rows`."""
    device, x, rows, width = plan.device, matrices.tensors[0], matrices.rows, matrices.width
    x_matrix, saved_matrix, out_matrix = matrices.operands
    compute = compute_type(x.dtype)
    if matrices.run > 1:
        together, tile = min(matrices.run, 64 // x.dtype.itemsize), SplitTile(256, 2, _WHOLE)
    else:
        again = summed or out_matrix is not None
        together, tile = 1, stream_tile(device, rows, width, x.dtype.itemsize, 1 + mode.backward, again)
    lanes = tile.threads * x.vector // together
    step = lanes * tile.vectors
    steps = cdiv(width, step)
    # Splits of equal length wait least for each other.
    length = step * cdiv(steps, 1 if together > 1 else min(cdiv(steps, tile.steps), tile.most_splits(device, rows)))
    splits = cdiv(width, length)
    if summed:
        loss = loss._replace(sums=plan.allocate(compute, (splits, rows)))
    plan.launch(
        split_softmax,
        cdiv(rows, together) * splits,
        x=x_matrix,
        saved=saved_matrix,
        out=out_matrix,
        loss=loss,
        workspace=allocate_workspace(plan, x, rows, splits),
        rows=matrices.rows_argument,
        width=matrices.width_argument,
        length=integer(length, max(x.vector, matrices.peeled)),
        TILE=_layout(device, tile, together, lanes, matrices.peeled),
        MODE=mode,
        COMPUTE=compute,
        INDEX=index,
        threads=tile.threads,
    )
    return loss.sums
