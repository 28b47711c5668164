"""The reduction engine's tiles, for a kept and a reduced axis."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.addressing import Dims, cdiv, power_of_two
from ..core.plan import VECTOR_BYTES, Device


class Tile(NamedTuple):
    kept: int
    reduced: int
    threads: int
    splits: int = 1
    stages: int = 1
    subtiles: int = 1
    """Of `kept` by `reduced` each, in one step. They share their lanes."""


def first_tile(device: Device, kept: Dims, reduced: Dims, itemsize: int) -> Tile:
    rows, length = count_of(kept), count_of(reduced)
    area, vector = 16384 // max(2, itemsize), VECTOR_BYTES // itemsize
    ragged = any([stride > 1 and stride % vector for _, stride in kept + reduced])
    along_reduced = reduced_is_fastest(kept, reduced)
    if not kept:
        across = 1
    elif along_reduced and ragged and length < 16 * vector:
        return short_row_tile(length, itemsize)
    elif along_reduced and not ragged and rows * length >= 2**22 and (lanes := _third_of(reduced, vector)):
        return Tile(256 * vector // lanes, lanes, 256, subtiles=3)
    elif along_reduced:
        # A short contiguous run wastes bandwidth unless the neighbouring kept elements come with it.
        run = run_of(reduced) * itemsize
        across = max(area // min(power_of_two(length), area, 4096), power_of_two(cdiv(256, run)))
        if len(reduced) > 1 and run >= 256 and length > area:
            across = 1
        elif rows < across and length > area:
            across = power_of_two(rows)
    elif rows * length <= 2**15:
        return second_tile(device, rows, length)
    elif length <= 256 and rows >= 2**15:
        return short_column_tile(kept, reduced, itemsize, ragged)
    else:
        across = _widened(device, min(power_of_two(run_of(kept)), 64), area, rows, length // 4)
    blocks, steps = cdiv(rows, across), cdiv(length, area // across)
    # Two prefetching programs fill a multiprocessor. A second launch costs about as much as 8 steps.
    resident, stages = 2, 3
    if kept and ragged and (not along_reduced or len(reduced) > 1):
        resident, stages = 4, 1  # prefetching single elements is slow
    splits = min(resident * device.multiprocessors // blocks, steps // 2) if steps > 8 else 1
    return Tile(across, area // across, 256, max(1, splits), stages)


def _third_of(reduced: Dims, vector: int) -> int:
    """The lanes of three subtiles that hold a short contiguous row, where a fourth would lie idle. Otherwise 0."""
    length = count_of(reduced)
    lanes = power_of_two(length) // 4
    return lanes if reduced == ((length, 1),) and length <= 3 * lanes and 2 * vector <= lanes <= 32 * vector else 0


def subtiled(device: Device, kept: Dims, reduced: Dims, itemsize: int) -> Tile:
    """For a state that is large or slow to merge. Fewer lanes take fewer registers, and leave less to merge."""
    tile, vector = first_tile(device, kept, reduced, itemsize), VECTOR_BYTES // itemsize
    length, warp_lanes = count_of(reduced), device.warp_size * vector
    if tile.subtiles > 1:
        return tile
    subtiles = min(4, tile.reduced)
    if reduced_is_fastest(kept, reduced):
        if kept and length < 8 * vector:
            return short_row_tile(length, itemsize)
        if min(tile.reduced, run_of(reduced)) > 4 * warp_lanes and count_of(kept) >= 16 * device.multiprocessors:
            return Tile(4, warp_lanes, 4 * device.warp_size, stages=3, subtiles=4)  # a warp merges without barriers
        subtiles = min(4, max(1, tile.reduced // (2 * vector)))
    stages = tile.stages if length > tile.reduced else 1
    return Tile(tile.kept, tile.reduced // subtiles, tile.threads, tile.splits, stages, subtiles)


def short_row_tile(length: int, itemsize: int) -> Tile:
    """For rows too short to peel. Merging lanes costs more than reading, so each takes a vector's worth or more."""
    vectors = length * max(2, itemsize) // VECTOR_BYTES
    lanes = min(8, power_of_two(vectors + 1) // 2 or 1)
    return Tile(256 // lanes, lanes, 128, subtiles=min(8, power_of_two(length) // lanes))


def short_column_tile(kept: Dims, reduced: Dims, itemsize: int, ragged: bool) -> Tile:
    """For many short columns. Two warps spend the least on adding up across threads at the end."""
    length = count_of(reduced)
    if run_of(kept) * itemsize <= 32 and length > 4:
        # Loads this narrow need many programs to keep enough of them in flight.
        return Tile(128, 1, 128, subtiles=8) if length <= 64 else Tile(32, 8, 64, subtiles=4)
    if ragged:
        return Tile(128, 32, 128) if length > 8 else Tile(512, 4, 128)
    # Prefetching bypasses the first-level cache, which runs of less than a sector need.
    stages = 3 if run_of(kept) * itemsize >= 32 else 1
    return Tile(128, 16, 64, stages=stages) if length > 32 and stages > 1 else Tile(512, 4, 64, stages=stages)


def second_tile(device: Device, rows: int, length: int) -> Tile:
    """Partial sums and small inputs are in cache, so narrow tiles that spread them over many programs win."""
    area = 2048
    across = _widened(device, 8, area, rows, length) if rows > 1 else 1
    return Tile(across, area // across, 256)


def merging_tile(device: Device, rows: int, length: int) -> Tile:
    """As `second_tile`, for partial states that cost too much to merge in lanes that hold nothing."""
    return Tile(16, 8, 128) if length <= 16 else second_tile(device, rows, length)


def _widened(device: Device, across: int, area: int, rows: int, length: int) -> int:
    """Reshape a tile that is longer than `length`, but only where there is enough work to be worth a compilation."""
    while area // across >= 2 * length and across < area and cdiv(rows, across) > 4 * device.multiprocessors:
        across *= 2
    return across


def count_of(dims: Dims) -> int:
    count = 1
    for size, _ in dims:
        count *= size
    return count


def run_of(dims: Dims) -> int:
    """The size of the fastest dimension."""
    size, _ = dims[0]
    return size


def reduced_is_fastest(kept: Dims, reduced: Dims) -> bool:
    if not kept or not reduced:
        return bool(reduced)
    (_, kept_stride), (_, reduced_stride) = kept[0], reduced[0]
    return (reduced_stride or math.inf) < (kept_stride or math.inf)
