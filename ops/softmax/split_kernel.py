"""Softmax and its kin on rows too wide for registers. Each split of a row is read twice, once from cache.

This is online softmax: a chunk of a row is summed up by a pair, its maximum and the total of its terms about that
maximum. Maxima start at the lowest finite number, so that a chunk of -inf needs no special case. In a backward pass
they are all zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..core.addressing import cdiv
from ..core.dtypes import compute_type, convert
from ..core.language import jit, tl
from ..core.plan import Device, Plan, Tensor, integer
from ..engines.row_view import Matrices, body_pointers, row_bounds
from ..engines.split_rows import SplitTile, allocate_workspace, exchange, nothing_known
from .terms import decay, record_row, result, term, weighted

_WHOLE = 2**40
"""Steps in a split that is its whole row."""


@jit
def _lowest(SHAPE: tl.tuple, BACKWARD: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    LOWEST: tl.constexpr = -1.7976931348623157e308 if COMPUTE.is_fp64() else -3.4028234663852886e38
    return tl.full(SHAPE, 0 if BACKWARD else LOWEST, COMPUTE)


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
    pointers = body_pointers(sources[0], row, column, PEEL)
    value = tl.load(pointers, mask, 0 if MODE[0] else -float("inf"), eviction_policy=POLICY).to(COMPUTE)
    if MODE[0]:
        return value, tl.load(body_pointers(sources[1], row, column, PEEL), mask, 0, eviction_policy=POLICY).to(COMPUTE)
    else:
        return value, value


@jit
def _absorbed(maxima: tl.tensor, totals: tl.tensor, loaded: tl.tuple, MODE: tl.tuple) -> tl.tuple:
    """Each lane's pair, after these further elements."""
    if not MODE[0]:
        before = maxima
        for i in tl.static_range(len(loaded)):
            maxima = tl.maximum(maxima, loaded[i][0])
        totals *= decay(before - maxima, MODE[2])
    terms = term(loaded[0][0], loaded[0][1], maxima, MODE)
    for i in tl.static_range(1, len(loaded)):
        terms += term(loaded[i][0], loaded[i][1], maxima, MODE)
    return maxima, totals + terms


@jit
def _pooled(maxima: tl.tensor, totals: tl.tensor, MODE: tl.tuple) -> tl.tuple:
    """The pair of each row, from those of its lanes. A single row's is two scalars, which any tile can use as is."""
    AXIS: tl.constexpr = 1 if len(totals.shape) == 2 and totals.shape[0] > 1 else None
    row_max = tl.zeros((), maxima.dtype)
    if not MODE[0]:
        row_max = tl.max(maxima, AXIS, keep_dims=AXIS is not None)
        totals *= decay(maxima - row_max, MODE[2])
    return row_max, tl.sum(totals, AXIS, keep_dims=AXIS is not None)


@jit
def _measured(
    sources: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    LANES: tl.constexpr,
    SUBTILES: tl.tuple,
    PEEL: tl.constexpr,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tuple:
    """A step comes in SUBTILES that share their LANES, and so share the work of rescaling to a new maximum."""
    maxima, totals = _lowest((row.shape[0], LANES), MODE[0], COMPUTE), tl.zeros((row.shape[0], LANES), COMPUTE)
    for first in range(start, stop, LANES * len(SUBTILES)):
        columns = [first + i * LANES + tl.arange(0, LANES)[None, :].to(row.dtype) for i in SUBTILES]
        loaded = [
            _load(sources, row, column, live & (column < stop), PEEL, MODE, COMPUTE, POLICY) for column in columns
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
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SUBTILES: tl.tuple,
    SLOTS: tl.constexpr,
    PEEL: tl.constexpr,
    MODE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each split, of this `length`, of ROWS rows. With a `workspace` or PEEL, that is one row."""
    SUMS: tl.constexpr = loss[2] is not None
    AGAIN: tl.constexpr = out is not None or SUMS
    POLICY: tl.constexpr = "evict_last" if AGAIN else "evict_first"
    sources, splits = (x, saved), tl.cdiv(width, length).to(tl.int32)
    block, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows if ROWS > 1 else tl.full((1, 1), True, tl.int1)
    head, body, remainder, in_remainder = row_bounds(block, width, PEEL)
    if PEEL > 1:
        remainder_values = _load(sources, row, remainder, in_remainder, 1, MODE, COMPUTE, "")

    if workspace is None:
        row_max, total = _measured(sources, row, live, 0, body, LANES, SUBTILES, PEEL, MODE, COMPUTE, POLICY)
    else:
        split, known = own, nothing_known(workspace, splits, SLOTS)
        while split < splits:
            skipped = split.to(INDEX) * length
            end = tl.minimum(skipped + length, body)
            split_max, split_total = _measured(
                sources, row, live, skipped, end, LANES, SUBTILES, PEEL, MODE, COMPUTE, POLICY
            )
            split, known = exchange(workspace, known, block, splits, own, split, split_max, split_total)
        maxima = tl.where(tl.arange(0, SLOTS) < splits, known[0].to(COMPUTE, bitcast=True), -float("inf"))
        row_max, total = _pooled(maxima, known[1].to(COMPUTE, bitcast=True), MODE)
    if PEEL > 1:
        # The remainder's first lane takes the body along.
        maxima, totals = (
            tl.full(remainder.shape, row_max, COMPUTE),
            tl.where(tl.arange(0, 2 * PEEL)[None, :] == 0, total, 0),
        )
        maxima, totals = _absorbed(maxima, totals, (remainder_values,), MODE)
        row_max, total = _pooled(maxima, totals, MODE)
    record_row(loss, row, live & (own == 0), row_max, total)

    if AGAIN:
        COLUMNS: tl.constexpr = LANES * len(SUBTILES)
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
            remainder_results = result(remainder_values[0], remainder_values[1], row_max, total, MODE)
            if out is not None:
                _store(out, row, remainder, remainder_results, in_remainder, 1)
            if SUMS:
                sums += tl.sum(weighted(loss, remainder_results, remainder, in_remainder), 1, keep_dims=True)
        if SUMS:
            tl.store(loss[2] + (own.to(INDEX) * rows + row), sums, live)


def stream_tile(device: Device, rows: int, width: int, itemsize: int, operands: int, again: bool) -> SplitTile:
    """Rows that are read `again` come in small splits, which keeps what is in flight within the cache."""
    if rows >= 2 * device.multiprocessors and operands == 1 and (not again or width * itemsize <= 2**16):
        return SplitTile(256, 16 // max(2, itemsize), _WHOLE)
    return SplitTile(128, 4 // operands, 2)


def stream_rows(
    plan: Plan, matrices: Matrices, loss: Sequence[Any], mode: tuple[bool, ...], index: torch.dtype
) -> Tensor | None:
    """As `softmax_rows`."""
    device, x, rows, width = plan.device, matrices.tensors[0], matrices.rows, matrices.width
    compute, summed = compute_type(x.dtype), loss[2]
    if matrices.run > 1:
        together, tile = min(matrices.run, 64 // x.dtype.itemsize), SplitTile(256, 2, _WHOLE)
    else:
        again = summed or matrices.operands[2] is not None
        together, tile = 1, stream_tile(device, rows, width, x.dtype.itemsize, 1 + mode[0], again)
    lanes = tile.threads * x.vector // together
    step = lanes * tile.vectors
    steps = cdiv(width, step)
    # Splits of equal length wait least for each other.
    length = step * cdiv(steps, 1 if together > 1 else min(cdiv(steps, tile.steps), tile.most_splits(device, rows)))
    splits = cdiv(width, length)
    sums = plan.allocate(compute, (splits, rows)) if summed else None
    plan.launch(
        split_softmax,
        cdiv(rows, together) * splits,
        *(*matrices.operands, (loss[0], loss[1], sums, loss[3]), allocate_workspace(plan, x, rows, splits)),
        *(*matrices.extent, integer(length, max(x.vector, matrices.peeled))),
        *(together, lanes, tuple(range(tile.vectors)), tile.slots(device), matrices.peeled),
        *(mode, compute, index),
        threads=tile.threads,
    )
    return sums
