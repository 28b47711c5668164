"""The tiles worth timing for each heuristic of the shared kernels. An op's `sweeps()` says on which shapes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tests.benchmark.case import DTYPES, Benchmark
from xpu_extension.ops.core.addressing import cdiv, power_of_two
from xpu_extension.ops.engines import pointwise, reduction, scan
from xpu_extension.ops.engines.rows import RowTile, spanning
from xpu_extension.ops.engines.split_rows import SplitTile
from xpu_extension.ops.movement import multi_copy
from xpu_extension.ops.norm.kernels import (
    columns,
    group_backward,
    group_forward,
    row_backward,
    row_forward,
    split_forward,
    split_group_backward,
    split_row_backward,
)
from xpu_extension.ops.norm.kernels.groups import GroupTile
from xpu_extension.ops.softmax import column_kernel, row_kernel, split_kernel


class Sweep(NamedTuple):
    case: Benchmark
    heuristics: list  # (module, name) wherever the function is looked up
    candidates: list
    answer: Callable = lambda candidate, *args: candidate

    @property
    def name(self):
        return f"{self.heuristics[0][1]}: {self.case.name}"


def row_tiles(x, vectors_per_thread):
    width, vector = x.sizes[-1], 16 // DTYPES[x.dtype].itemsize
    for threads, rows in itertools.product((32, 64, 128, 256, 512, 1024), (1, 2, 4, 8, 16, 32, 64)):
        tile = spanning(rows, width, threads, vector)
        vectors = rows * tile.columns * tile.subtiles / (threads * vector)
        if min(vectors_per_thread) <= vectors <= max(vectors_per_thread) and (rows == 1 or threads <= 256):
            yield tile


def persistent(tiles, width, column_bytes, in_flight=(24, 100)):
    """Those that prefetch between so many kilobytes on a multiprocessor."""
    return [
        tile._replace(resident=resident, stages=stages)
        for tile, resident, stages in itertools.product(tiles, (1, 2, 3, 4, 8), (3, 4, 5))
        if in_flight[0] <= resident * (stages - 1) * tile.rows * width * column_bytes / 1024 <= in_flight[1]
        and 128 <= resident * tile.threads <= 1024
    ]


def row_forward_sweep(case, x):
    width = x.sizes[-1]
    candidates = list(row_tiles(x, (2, 8)))
    if width % 8 or 4096 < width <= 16384:
        candidates += persistent(candidates, width, DTYPES[x.dtype].itemsize)
    return Sweep(case, [(row_forward, "forward_tile")], candidates)


def row_backward_sweep(case, x):
    tiles = [tile for tile in row_tiles(x, (2, 6)) if tile.threads <= 512]
    candidates = persistent(tiles, x.sizes[-1], 2 * DTYPES[x.dtype].itemsize, (32, 100))
    return Sweep(case, [(row_backward, "backward_tile")], candidates)


def epilogue_sweeps(forward, both, x):
    tiles = [
        tile for tile in row_tiles(x, (1, 4)) if tile.threads <= 512 and tile.threads * 8 <= power_of_two(x.sizes[-1])
    ]
    yield Sweep(forward, [(row_forward, "forward_tile")], tiles + persistent(tiles[:4], x.sizes[-1], 4, (32, 64)))
    yield Sweep(both, [(row_backward, "backward_tile")], persistent(tiles, x.sizes[-1], 6, (32, 100)))


def group_sweeps(forward, both):
    def answer(candidate, channels, size, itemsize, operands):
        cuts, elements = candidate
        channels, columns = power_of_two(channels), power_of_two(size) // cuts
        threads = channels * columns * cuts // elements
        groups = max(1, 128 // max(1, threads))
        return GroupTile(groups, channels, columns, min(1024, max(128, threads)), cdiv(size, columns))

    candidates = [pair for pair in itertools.product((1, 2, 4, 8), (4, 8, 16, 32, 64)) if pair[0] <= pair[1]]
    for case, module in zip((forward, both), (group_forward, group_backward), strict=True):
        yield Sweep(case, [(module, "group_tile")], candidates, answer)


def row_sums_sweep(case):
    def answer(candidate, device, rows, itemsize):
        vectors, threads, stages = candidate
        return RowTile(1, vectors * threads * 16 // itemsize, threads, stages=stages)

    return Sweep(
        case, [(split_row_backward, "row_sums_tile")], list(itertools.product((1, 2), (256, 512, 1024), (1, 3))), answer
    )


def split_sweep(case, module=split_forward):
    vectors = (2, 4) if module is split_forward else (1, 2, 4)
    tiles = itertools.starmap(SplitTile, itertools.product((64, 128, 256, 512), vectors, (1, 2, 4, 8)))
    return Sweep(case, [(module, "split_tile")], [tile for tile in tiles if 4 <= tile.vectors * tile.steps <= 32])


def group_split_sweeps(forward, both):
    return split_sweep(forward), split_sweep(both, split_group_backward)


def softmax_row_sweep(case, x):
    width = x.sizes[-1]
    if width % 8 and width < 256:
        shapes = itertools.product((8, 16, 32), (64, 128), (1, 2, 4, 8))
        tiles = [
            RowTile(threads // lanes * rows, lanes, threads, cdiv(width, lanes)) for lanes, threads, rows in shapes
        ]
        tiles = [tile for tile in tiles if 6 <= tile.rows * width / tile.threads <= 32]
    else:
        tiles = [tile for tile in row_tiles(x, (1.5, 8)) if tile.rows == 1 or tile.threads == 128]
    return Sweep(case, [(row_kernel, "softmax_tile")], tiles)


def stream_sweep(case, whole=False):
    shapes = itertools.product((128, 256, 512), (2, 4, 8), (2**20,) if whole else (1, 2, 4, 8))
    tiles = [SplitTile(*shape) for shape in shapes if whole or 4 <= shape[1] * shape[2] <= 32]
    return Sweep(case, [(split_kernel, "stream_tile")], [*tiles, SplitTile(1024, 4, 2**20)])


def reduction_sweep(case, widths):
    """`widths` are tried along the fast axis."""

    def answer(candidate, device, kept, reduced, itemsize):
        tile_bytes, threads, fast, programs, stages = candidate
        area = tile_bytes // itemsize
        fast = min(area, fast)
        across = area // fast if reduction.reduced_is_fastest(kept, reduced) else fast
        splits = programs * device.multiprocessors // cdiv(reduction.count_of(kept), across)
        splits = max(1, min(splits, reduction.count_of(reduced) * across // area))
        return reduction.Tile(across, area // across, threads, splits, stages)

    shapes = [(8192, 128), (16384, 256), (32768, 512)]
    candidates = [(*shape, *rest) for shape, *rest in itertools.product(shapes, widths, (1, 2, 3), (3, 4))]
    return Sweep(case, [(reduction, "first_tile")], candidates, answer)


def short_reduction_sweep(case):
    shapes = itertools.product((64, 128, 256, 512, 1024), (4, 8, 16, 32), (64, 128), (1, 3))
    tiles = [reduction.Tile(*shape[:3], 1, shape[3]) for shape in shapes if 16 <= shape[0] * shape[1] / shape[2] <= 64]
    return Sweep(case, [(reduction, "first_tile")], tiles)


def subtiled_rows_sweep(case):
    """For long rows of half precision: a warp for each, or several."""
    shapes = [(2, 256, 64), (4, 256, 128), (8, 256, 256), (1, 512, 64), (1, 1024, 128)]
    tiles = [reduction.Tile(*shape, 1, stages, 4) for shape in shapes for stages in (1, 3)]
    tiles += [reduction.Tile(4, 256, 128, 1, stages, subtiles) for stages, subtiles in [(4, 2), (1, 8), (2, 8)]]
    return Sweep(case, [(reduction, "subtiled")], tiles)


def subtiled_columns_sweep(case):
    def answer(candidate, device, kept, reduced, itemsize):
        across, subtiles, stages, resident = candidate
        splits = max(1, resident * device.multiprocessors // cdiv(reduction.count_of(kept), across))
        return reduction.Tile(across, 16384 // itemsize // across // subtiles, 256, splits, stages, subtiles)

    tiles = [(64, 1, 3, 2), *itertools.product((64, 128), (4,), (3, 4), (2, 3))]
    return Sweep(case, [(reduction, "subtiled")], tiles, answer)


def thirds_sweep(case, lanes):
    """For rows of half precision that are three times so many `lanes` long."""
    shapes = [(128, 1), (256, 1), (128, 2), (256, 2)]
    tiles = [reduction.Tile(threads * 8 * rows // lanes, lanes, threads, subtiles=3) for threads, rows in shapes]
    return Sweep(case, [(reduction, "first_tile")], [*tiles, reduction.Tile(2048 // lanes, 4 * lanes, 256, stages=3)])


def scan_columns_sweep(case):
    """For fp32. A `resident` of 0 forbids splits."""
    shapes = [
        (32, 32, 256, 8),
        (32, 64, 512, 4),
        (32, 32, 256, 4),
        (16, 32, 128, 8),
        (16, 64, 256, 4),
        (64, 32, 512, 4),
    ]
    tiles = [scan.ScanTile(*shape, stages, 0) for shape in shapes for stages in (3, 4, 5)]
    return Sweep(case, [(scan, "column_tile")], [*tiles, scan.ScanTile(128, 4, 128, 8, resident=4)])


def scan_rows_sweep(case):
    shapes = [(1, 4096, 128), (1, 4096, 512), (1, 2048, 128), (1, 2048, 256), (1, 1024, 128), (4, 512, 128)]
    return Sweep(case, [(scan, "row_tile")], [scan.ScanTile(*shape) for shape in shapes])


def column_softmax_sweep(case):
    shapes = itertools.product((256, 512), ((4, 3), (4, 1), (8, 1)), (4, 16))
    tiles = [column_kernel.MapTile(row_bytes, *loads, resident) for row_bytes, loads, resident in shapes]
    return Sweep(case, [(column_kernel, "map_tile")], tiles, lambda c, n: c._replace(subtiles=c.subtiles // n))


def pointwise_sweep(case):
    if "transposed" in case.name:
        tiles = [(*tile, threads) for tile in [(32, 64), (64, 64), (64, 128), (128, 64)] for threads in (128, 256)]
        return Sweep(case, [(pointwise, "square_tile")], tiles, lambda c, *_: pointwise.Tile(*c))
    tiles = [(1, elements * threads, threads) for elements in (4, 8, 16) for threads in (128, 256)]
    return Sweep(case, [(pointwise, "linear_tile")], tiles, lambda c, *_: pointwise.Tile(*c))


def linear_sweep(case, module=pointwise, name="linear_tile"):
    tiles = [pointwise.Tile(1, elements * threads, threads) for elements in (4, 8, 16, 32) for threads in (128, 256)]
    return Sweep(case, [(module, name)], tiles)


def transposing_sweep(case):
    sides = [pair for pair in itertools.product((16, 32, 64, 128, 256), repeat=2) if 2048 <= pair[0] * pair[1] <= 8192]
    return Sweep(
        case, [(pointwise, "square_tile")], [pointwise.Tile(*pair, threads) for pair in sides for threads in (128, 256)]
    )


def slice_sweep(case):
    return linear_sweep(case, multi_copy, "slice_tile")


def column_sweeps(case, heuristics=("partials_tile", "results_tile")):
    """A candidate's loads in a step are shared among the operands, so that it stands for both passes."""
    long = [(row, 128, loads, stages) for row in (128, 256) for loads, stages in ((2, 4), (4, 3), (4, 4))]
    short = [
        (row, threads, 4, 1, threads * 64 * steps)
        for row in (128, 512)
        for threads, steps in ((128, 1), (128, 2), (256, 1))
    ]
    tiles = {
        "whole_tile": [(*shape, size) for shape in [*long, (64, 128, 8, 1), (64, 64, 8, 1)] for size in (2**16, 2**17)],
        "partials_tile": [(*shape, 0) for shape in [*long, (512, 256, 4, 3)]],
        "results_tile": [*short, (256, 128, 4, 3, 2**15), *((*shape, 0) for shape in long)],
    }

    def answer(tile, *arguments):
        return tile._replace(subtiles=tile.subtiles // arguments[-1])

    for name in heuristics:
        yield Sweep(case, [(columns, name)], list(itertools.starmap(columns.ColumnTile, tiles[name])), answer)
