"""The reduction engine: sums over any dimensions of any strided tensor, without a copy.

The dimensions are sorted by stride and merged into a *kept* and a *reduced* axis. A program adds up 2-D tiles for a
block of the kept axis. When those blocks are too few to fill the device, the reduced axis is split among programs,
and a second launch adds their partial sums in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.addressing import Dims, cdiv, index_type, locate, merge, offsets, operand, peel, power_of_two
from ..core.dtypes import HALVES, compute_type, convert, divide
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Device, Plan, Tensor, cached, integer, real, require

MAX_CHAIN = 32
"""Additions in sequence, beyond which rounding shows in an fp32 or fp64 result."""


class SumLayout(NamedTuple):
    """A tile as the kernel takes it. The splits come at run time instead, so that changing them compiles nothing."""

    kept: int
    reduced: int
    peel: int
    """Above 1 the reduced axis is contiguous, and is read in aligned vectors of that many elements."""
    stages: int


_sum_layout = cached(SumLayout)


@jit
def reduce_sum(
    source: tl.tuple,
    out: tl.tuple,
    kept: tl.tensor,
    reduced: tl.tensor,
    splits: tl.tensor,
    divisor: tl.tensor,
    TILE: tl.tuple,
    CAST: tl.constexpr,
    TOTAL: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    KEPT: tl.constexpr = TILE.kept
    REDUCED: tl.constexpr = TILE.reduced
    PEEL: tl.constexpr = TILE.peel
    x, kept_layout, reduced_layout = source
    blocks = tl.cdiv(kept, KEPT)
    split = tl.program_id(0).to(INDEX) // blocks
    row = tl.program_id(0).to(INDEX) % blocks * KEPT + tl.arange(0, KEPT)[:, None]
    start = locate(row, kept_layout)
    length = reduced
    if PEEL > 1:
        _, length, remainder, in_remainder = peel(start, reduced, PEEL)
        remainder_values = tl.load(x + start + remainder, (row < tl.where(split == 0, kept, 0)) & in_remainder, 0)
        start = (start + PEEL - 1) // PEEL * PEEL

    total = tl.zeros((KEPT, REDUCED), TOTAL)
    for first in tl.range(split * REDUCED, reduced, splits.to(INDEX) * REDUCED, num_stages=TILE.stages):
        column = first + tl.arange(0, REDUCED)[None, :]
        values = tl.load(x + (start + locate(column, reduced_layout)), (row < kept) & (column < length), 0)
        total += convert(convert(values, CAST), TOTAL)

    result = tl.sum(total, 1, keep_dims=True)
    if PEEL > 1:
        result += tl.sum(convert(convert(remainder_values, CAST), TOTAL), 1, keep_dims=True)
    if divisor is not None:
        result = divide(result, divisor)
    result = convert(result, out[0].dtype.element_ty)
    tl.store(out[0] + (split * kept + offsets(out, (row,))), result, row < kept)


class Tile(NamedTuple):
    kept: int
    reduced: int
    threads: int
    splits: int = 1
    stages: int = 1


def first_tile(device: Device, kept: Dims, reduced: Dims, itemsize: int) -> Tile:
    rows, length = _count(kept), _count(reduced)
    area, vector = 16384 // max(2, itemsize), VECTOR_BYTES // itemsize
    ragged = any([stride > 1 and stride % vector for _, stride in kept + reduced])
    along_reduced = _reduced_is_fastest(kept, reduced)
    if not kept:
        across = 1
    elif ragged and along_reduced and 16 < length < 16 * vector and rows >= 2**14:
        return Tile(128, 16, 256)  # too short to peel, and sums across few threads are the cheaper
    elif along_reduced:
        # A short contiguous run wastes bandwidth unless the neighbouring kept elements come with it.
        run = _run(reduced) * itemsize
        across = max(area // min(power_of_two(length), area, 4096), power_of_two(cdiv(256, run)))
        if len(reduced) > 1 and run >= 256 and length > area:
            across = 1
        elif rows < across and length > area:
            across = power_of_two(rows)
    elif rows * length <= 2**15:
        return second_tile(device, rows, length)
    elif length <= 256 and rows >= 2**15:
        return short_tile(kept, reduced, itemsize, ragged)
    else:
        across = _widened(device, min(power_of_two(_run(kept)), 64), area, rows, length // 4)
    blocks, steps = cdiv(rows, across), cdiv(length, area // across)
    # Two prefetching programs fill a multiprocessor. A second launch costs about as much as 8 steps.
    resident, stages = 2, 3
    if kept and ragged and not along_reduced:
        resident, stages = 4, 1  # prefetching single elements is slow
    splits = min(resident * device.multiprocessors // blocks, steps // 2) if steps > 8 else 1
    return Tile(across, area // across, 256, max(1, splits), stages)


def short_tile(kept: Dims, reduced: Dims, itemsize: int, ragged: bool) -> Tile:
    """For many short columns. Two warps spend the least on adding up across threads at the end."""
    length = _count(reduced)
    if ragged:
        return Tile(128, 32, 128) if length > 8 else Tile(512, 4, 128)
    # Prefetching bypasses the first-level cache, which runs of less than a sector need.
    stages = 3 if _run(kept) * itemsize >= 32 else 1
    return Tile(128, 16, 64, stages=stages) if length > 32 and stages > 1 else Tile(512, 4, 64, stages=stages)


def second_tile(device: Device, rows: int, length: int) -> Tile:
    """Partial sums and small inputs are in cache, so narrow tiles that spread them over many programs win."""
    area = 2048
    across = _widened(device, 8, area, rows, length) if rows > 1 else 1
    return Tile(across, area // across, 256)


def _widened(device: Device, across: int, area: int, rows: int, length: int) -> int:
    """Reshape a tile that is longer than `length`, but only where there is enough work to be worth a compilation."""
    while area // across >= 2 * length and across < area and cdiv(rows, across) > 4 * device.multiprocessors:
        across *= 2
    return across


def reduce_dims(
    plan: Plan,
    x: Tensor,
    dims: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype,
    *,
    mean: bool = False,
    round_first: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Plan an ATen sum or mean of `x.to(dtype)`. No `dims` means all of them.

    Without `round_first`, only the result is rounded to half precision. A given `out` is contiguous.
    """
    rank = max(1, len(x.shape))
    chosen = {dim % rank for dim in dims} if dims else set(range(rank))
    require(rank <= 64 and (not dims or (len(chosen) == len(dims) and -rank <= min(dims) and max(dims) < rank)))

    kept, reduced, shape, step = [], [], [], 1
    for dim in range(len(x.shape) - 1, -1, -1):
        size, stride = x.shape[dim], x.strides[dim]
        # Expanded dimensions sort last: they say nothing about which axis is fast.
        if dim in chosen:
            reduced.append((stride or math.inf, size, stride))
            shape += [1] * keepdim
        else:
            kept.append((stride or math.inf, size, stride, step))
            shape.append(size)
            step *= size
    kept.sort()
    reduced.sort()
    out = out or plan.allocate(dtype, shape[::-1])
    _reduce(
        plan,
        x,
        merge([(size, stride) for _, size, stride, _ in kept]),
        merge([(size, stride) for _, size, stride in reduced]),
        out,
        merge([(size, out_stride) for _, size, _, out_stride in kept]),
        dtype if round_first else compute_type(dtype),
        x.numel // out.numel if mean else None,
    )
    return out


def _reduce(
    plan: Plan, x: Tensor, kept: Dims, reduced: Dims, out: Tensor, placed: Dims, cast: torch.dtype, divisor: int | None
) -> None:
    """`placed` gives each kept element's offset in `out`."""
    rows = _count(kept)
    fold = _fold(x, kept, reduced)
    if fold > 1:
        kept, reduced = ((rows * fold, 1),), merge([(_run(reduced) // fold, rows * fold), *reduced[1:]])
    tile = first_tile(plan.device, kept, reduced, x.dtype.itemsize)
    total = compute_type(out.dtype) if out.dtype.is_floating_point else torch.int64
    splits = tile.splits
    if out.dtype.is_floating_point:
        chain = MAX_CHAIN * (256 if out.dtype in HALVES else 1)
        splits = max(splits, cdiv(_count(reduced), tile.reduced * chain))
    if splits > 1:
        splits = max(1, min(splits, scratch_limit(x) // (rows * fold * total.itemsize)))
    if splits * fold == 1:
        _launch(plan, x, kept, reduced, out, placed, tile, 1, cast, total, divisor)
        return
    partial = plan.allocate(total, (splits * fold, rows))
    _launch(plan, x, kept, reduced, partial, ((rows * fold, 1),), tile, splits, cast, total, None)
    tile = second_tile(plan.device, rows, splits * fold)
    _launch(plan, partial, merge([(rows, 1)]), ((splits * fold, rows),), out, placed, tile, 1, total, total, divisor)


def _fold(x: Tensor, kept: Dims, reduced: Dims) -> int:
    """How many rows of a matrix to read as one, so that column sums of an odd width get vector loads."""
    if len(kept) != 1 or not reduced or x.numel < 2**20:
        return 1
    (width, column_stride), (height, row_stride) = kept[0], reduced[0]
    if column_stride != 1 or row_stride != width or width % x.vector == 0:
        return 1
    fold = x.vector // math.gcd(width, x.vector)
    small = width * fold * 8 <= scratch_limit(x)
    return fold if small and height % fold == 0 and height >= 64 * fold else 1


def _launch(
    plan: Plan,
    x: Tensor,
    kept: Dims,
    reduced: Dims,
    out: Tensor,
    placed: Dims,
    tile: Tile,
    splits: int,
    cast: torch.dtype,
    total: torch.dtype,
    divisor: int | None,
) -> None:
    """`splits` replaces the tile's own, since accuracy may need more and scratch memory allow fewer."""
    rows, length, vector = _count(kept), _count(reduced), x.vector
    along_reduced = _reduced_is_fastest(kept, reduced)
    contiguous = along_reduced and x.aligned and reduced == ((length, 1),)
    peeled = contiguous and length >= 16 * vector and x.slot < plan.inputs
    # A whole-tensor sum always peels, so that its length does not choose the kernel.
    if peeled and kept:
        peeled = length % vector > 0 or any([stride % vector for _, stride in kept])
    plan.launch(
        reduce_sum,
        cdiv(rows, tile.kept) * splits,
        source=operand(x, kept, reduced),
        out=operand(out, placed),
        kept=integer(rows, 1 if along_reduced else vector),
        reduced=integer(length, vector if along_reduced and not peeled and (kept or not contiguous) else 1),
        splits=integer(splits),
        divisor=divisor and real(divisor, total),
        TILE=_sum_layout(tile.kept, tile.reduced, vector if peeled else 1, tile.stages),
        CAST=cast,
        TOTAL=total,
        INDEX=index_type(x),
        threads=tile.threads,
    )


def scratch_limit(x: Tensor) -> int:
    """Bytes that an op on `x` may take for partial results."""
    return max(15 * 10**6, x.numel * x.dtype.itemsize // 22)


def _count(dims: Dims) -> int:
    count = 1
    for size, _ in dims:
        count *= size
    return count


def _run(dims: Dims) -> int:
    """The size of the fastest dimension."""
    size, _ = dims[0]
    return size


def _reduced_is_fastest(kept: Dims, reduced: Dims) -> bool:
    if not kept or not reduced:
        return bool(reduced)
    (_, kept_stride), (_, reduced_stride) = kept[0], reduced[0]
    return (reduced_stride or math.inf) < (kept_stride or math.inf)
