"""The scan engine: running sums along one dimension of any strided tensor.

A program walks along that dimension for a block of the other, *kept* ones, and carries its sums from step to step.
When those blocks are too few to fill the device, the dimension is cut into splits. The reduction engine then sums each
split first, and a program starts from the totals of the splits before its own. No program waits for another.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.addressing import as_matrix, cdiv, index_type, locate, power_of_two
from ..core.dtypes import convert
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Decline, Device, Plan, Tensor, cached, integer
from .combiners import SUM
from .reduction import Reduction, chain_for, reduce_into
from .rows import is_columnar


class ScanLayout(NamedTuple):
    kept: int
    lanes: int
    subtiles: tuple[int, ...]
    """Each lane takes so many consecutive elements, and only their totals are scanned across threads."""
    stages: int
    """0 promises a single step, which along rows needs half the registers."""


@jit
def _joined(total: tl.tensor, before: tl.tensor, next_total: tl.tensor, next_before: tl.tensor) -> tl.tuple:
    """Scans both the sum up to a lane and that before it. Subtracting the lane's own would turn infinity into NaN."""
    return total + next_total, total + next_before


@jit
def scan_tiles(
    x: tl.tuple,
    out: tl.tuple,
    totals: tl.tuple,
    kept: tl.tensor,
    length: tl.tensor,
    split_length: tl.tensor,
    TILE: tl.tuple,
    TOTAL: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`totals` are those of every split but the last, if there are several."""
    RUN: tl.constexpr = len(TILE.subtiles)
    STEP: tl.constexpr = TILE.lanes * RUN
    OUT: tl.constexpr = out[0].dtype.element_ty
    blocks = tl.cdiv(kept, TILE.kept)
    split = tl.program_id(0).to(INDEX) // blocks
    row = tl.program_id(0).to(INDEX) % blocks * TILE.kept + tl.arange(0, TILE.kept)[:, None]
    lane, live = tl.arange(0, TILE.lanes)[None, :], row < kept
    carry = tl.zeros((TILE.kept, 1), TOTAL)
    if totals is not None:
        earlier = tl.zeros((TILE.kept, TILE.lanes), TOTAL)
        for other in range(0, split, TILE.lanes):
            pointers = totals[0] + (locate(row, totals[1]) + locate(other + lane, totals[2]))
            earlier += tl.load(pointers, live & (other + lane < split), 0)
        carry = tl.sum(earlier, 1, keep_dims=True)

    x_start, out_start, start = locate(row, x[1]), locate(row, out[1]), split * split_length
    stop = start + tl.minimum(split_length, length - start)
    for step in tl.range(0, tl.cdiv(stop - start, STEP) if TILE.stages else 1, num_stages=TILE.stages or 1):
        columns = [start + step * STEP + lane * RUN + i for i in TILE.subtiles]
        loaded = [tl.load(x[0] + (x_start + locate(column, x[2])), live & (column < length), 0) for column in columns]
        terms = [convert(convert(values, OUT), TOTAL) for values in loaded]
        sums = (terms[0],)  # type: tl.tuple
        for i in tl.static_range(1, RUN):
            sums = sums + (sums[i - 1] + terms[i],)
        before, lane_totals = carry, sums[RUN - 1]
        if RUN == 1:
            sums = (tl.cumsum(lane_totals, 1),)
        elif TILE.lanes > 1:
            before += tl.associative_scan((lane_totals, tl.zeros_like(lane_totals)), 1, _joined)[1]
        for i in tl.static_range(RUN):
            results = convert(before + sums[i], OUT)
            tl.store(out[0] + (out_start + locate(columns[i], out[2])), results, live & (columns[i] < stop))
        carry += tl.sum(lane_totals, 1, keep_dims=True)


class ScanTile(NamedTuple):
    kept: int
    lanes: int
    threads: int
    subtiles: int = 1
    stages: int = 1
    resident: int = 2
    """Programs that fill a multiprocessor."""


def row_tile(rows: int, length: int, itemsize: int) -> ScanTile:
    """Along contiguous rows. Short programs that hold a whole row stream best."""
    lanes = min(power_of_two(length), 16384 // max(4, itemsize))
    if rows * length <= 2**16:
        lanes = lanes if lanes.bit_length() % 2 else 2 * lanes  # steps of 4 bound the compilations
    area = max(lanes, 1024)
    return ScanTile(area // lanes, lanes, max(128, area // 16), stages=3)


def column_tile(device: Device, columns: int, run: int, length: int, itemsize: int) -> ScanTile:
    """Down columns, `run` of which lie side by side.

    A block is as wide as still leaves enough of them, since splits cost a second reading.
    """
    vector, fill = VECTOR_BYTES // max(2, itemsize), columns * itemsize / device.multiprocessors
    if columns * length <= 2**16 and length > 8:
        return ScanTile(8, 256, 256)  # bound by latency, so that no other shape would repay its compilation
    if length <= 24:
        return ScanTile((128 if length <= 4 else 32) * vector, 1, 128, 8)
    if run < min(8, columns):
        lanes = 64 if length <= 128 else 256  # so narrow that a column's own elements share their sectors
        return ScanTile(1024 // lanes, lanes, 128, resident=8)
    if length <= 256 and columns >= 32 * vector:
        return ScanTile(32, 4, 128, 8)
    if fill >= 8192:
        return ScanTile(128 * vector, 1, 128, 8)
    if fill >= 2048:
        return ScanTile(32 * vector, 4, 128, 8, resident=4)
    across = min(power_of_two(columns), (4 if 48 <= fill < 96 else 8) * vector)
    lanes = 256 * min(vector, across) // across
    # A single program has to keep a multiprocessor's loads in flight.
    return ScanTile(across, lanes, 256, 8, min(4, 1 + device.shared_bytes // 2**16), resident=1)


@cached
def _layout(tile: ScanTile, walks: bool) -> ScanLayout:
    return ScanLayout(tile.kept, tile.lanes, tuple(range(tile.subtiles)), tile.stages if walks else 0)


def running_sums(plan: Plan, x: Tensor, dim: int, out: Tensor, total: torch.dtype) -> None:
    """Of `x.to(out.dtype)` along `dim`, added up as `total`. `out` is contiguous."""
    device, source, target = plan.device, x.with_last(dim), out.with_last(dim)
    axis, length, itemsize = len(source.shape) - 1, source.shape[-1], max(x.dtype.itemsize, out.dtype.itemsize)
    kept, down_x, down_out = x.numel // length, is_columnar(source, axis), is_columnar(target, axis)
    if length == 1 or (down_out and source.strides[-1] != 1):
        tile = column_tile(device, kept, target.strides[-1], length, itemsize)
    elif down_x or down_out:
        tile = ScanTile(32, 64, 256)
    else:
        tile = row_tile(kept, length, itemsize)
    vector = VECTOR_BYTES // itemsize
    if not x.aligned or any([stride > 1 and stride % vector for stride in x.strides]):
        tile = tile._replace(stages=1, resident=max(2, tile.resident))  # prefetching single elements is slow

    step = tile.lanes * tile.subtiles
    tile = tile._replace(kept=device.coarsened(tile.kept, step, lambda side: cdiv(kept, side)))
    blocks, steps, wave = cdiv(kept, tile.kept), cdiv(length, step), tile.resident * device.multiprocessors
    # A launch for the totals costs about as much as 8 steps, and the second reading a third of the bandwidth.
    splits = 1 if steps <= 8 or 3 * blocks >= 2 * wave else 2 * wave // blocks
    split_length = cdiv(steps, splits) * step
    splits, totals = cdiv(length, split_length), None
    if splits > 1:
        if kept == 1 and x.dtype == out.dtype and x.strides[dim] == 1 and length * itemsize > 2**24:
            raise Decline("native is faster")  # it reads a single row once, and this one is too long for the cache
        outer, stride = source.shape[:-1], source.strides[-1]
        whole = x.view((splits - 1, *outer, split_length), (split_length * stride, *source.strides))
        totals = plan.allocate(total, (splits - 1, *outer))
        reduction = Reduction(SUM, out.dtype, (total,), chain_for(out.dtype))
        reduce_into(plan, reduction, [whole], [axis + 1], [totals])
    plan.launch(
        scan_tiles,
        blocks * splits,
        x=as_matrix(source, axis),
        out=as_matrix(target, axis),
        totals=totals and as_matrix(totals.with_last(0), axis),
        kept=integer(kept, vector if down_x or down_out else 1),
        length=integer(length, 1 if down_x and down_out else vector),
        split_length=integer(split_length, vector),
        TILE=_layout(tile, split_length > step or down_out),
        TOTAL=total,
        INDEX=index_type(x, out),
        threads=tile.threads,
    )
