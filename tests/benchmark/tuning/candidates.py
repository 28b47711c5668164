"""What the sweep tries: for each heuristic, shapes across its range and the tiles worth timing on them."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tests.benchmark import cases
from tests.benchmark.case import DTYPES, Benchmark, bf16, fp16, fp32
from tests.benchmark.cases import CASES
from xpu_extension.ops.core.addressing import cdiv, power_of_two
from xpu_extension.ops.engines import pointwise, reduction
from xpu_extension.ops.engines.rows import RowTile, spanning
from xpu_extension.ops.engines.split_rows import SplitTile
from xpu_extension.ops.norm.kernels import (
    group_backward,
    group_forward,
    row_backward,
    row_forward,
    split_forward,
    split_group_backward,
    split_row_backward,
)
from xpu_extension.ops.norm.kernels.groups import GroupTile


class Sweep(NamedTuple):
    case: Benchmark
    heuristics: list  # (module, name) wherever the function is looked up
    candidates: list
    answer: Callable = lambda candidate, *args: candidate

    @property
    def name(self):
        return f"{self.heuristics[0][1]}: {self.case.name}"


def named(prefix):
    return [case for case in CASES if case.name.startswith(prefix)]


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


def forward_sweep(x):
    width = x.sizes[-1]
    candidates = list(row_tiles(x, (2, 8)))
    if width % 8 or 4096 < width <= 16384:
        candidates += persistent(candidates, width, DTYPES[x.dtype].itemsize)
    return Sweep(cases.layer_norm_case("", x), [(row_forward, "forward_tile")], candidates)


def backward_sweep(x):
    tiles = [tile for tile in row_tiles(x, (2, 6)) if tile.threads <= 512]
    candidates = persistent(tiles, x.sizes[-1], 2 * DTYPES[x.dtype].itemsize, (32, 100))
    return Sweep(cases.layer_norm_backward_case("", x), [(row_backward, "backward_tile")], candidates)


def gating_sweeps(x):
    forward, both = cases.gating_cases("", x)
    tiles = [
        tile for tile in row_tiles(x, (1, 4)) if tile.threads <= 512 and tile.threads * 8 <= power_of_two(x.sizes[-1])
    ]
    yield Sweep(forward, [(row_forward, "forward_tile")], tiles + persistent(tiles[:4], x.sizes[-1], 4, (32, 64)))
    yield Sweep(both, [(row_backward, "backward_tile")], persistent(tiles, x.sizes[-1], 6, (32, 100)))


def group_sweeps(run, x):
    def answer(candidate, channels, size, itemsize, operands):
        cuts, elements = candidate
        channels, columns = power_of_two(channels), power_of_two(size) // cuts
        threads = channels * columns * cuts // elements
        groups = max(1, 128 // max(1, threads))
        return GroupTile(groups, channels, columns, min(1024, max(128, threads)), cdiv(size, columns))

    candidates = [pair for pair in itertools.product((1, 2, 4, 8), (4, 8, 16, 32, 64)) if pair[0] <= pair[1]]
    for case, module in zip(cases.plane_norm_cases("", run, x), (group_forward, group_backward), strict=True):
        yield Sweep(case, [(module, "group_tile")], candidates, answer)


def row_sums_sweep(case):
    def answer(candidate, device, rows, itemsize):
        vectors, threads, stages = candidate
        return RowTile(1, vectors * threads * 16 // itemsize, threads, stages=stages)

    return Sweep(
        case, [(split_row_backward, "row_sums_tile")], list(itertools.product((1, 2), (256, 512, 1024), (1, 3))), answer
    )


def split_sweep(case, module):
    vectors = (2, 4) if module is split_forward else (1, 2, 4)
    tiles = itertools.starmap(SplitTile, itertools.product((64, 128, 256, 512), vectors, (1, 2, 4, 8)))
    return Sweep(case, [(module, "split_tile")], [tile for tile in tiles if 4 <= tile.vectors * tile.steps <= 32])


def group_split_sweeps(run, x):
    return map(split_sweep, cases.plane_norm_cases("", run, x), (split_forward, split_group_backward))


def reduction_sweep(name, widths):
    """`widths` are tried along the fast axis."""

    def answer(candidate, device, kept, reduced, itemsize):
        tile_bytes, threads, fast, programs, stages = candidate
        area = tile_bytes // itemsize
        fast = min(area, fast)
        across = area // fast if reduction._reduced_is_fastest(kept, reduced) else fast
        splits = programs * device.multiprocessors // cdiv(reduction._count(kept), across)
        splits = max(1, min(splits, reduction._count(reduced) * across // area))
        return reduction.Tile(across, area // across, threads, splits, stages)

    shapes = [(8192, 128), (16384, 256), (32768, 512)]
    candidates = [(*shape, *rest) for shape, *rest in itertools.product(shapes, widths, (1, 2, 3), (3, 4))]
    return Sweep(named(name)[0], [(reduction, "first_tile")], candidates, answer)


def pointwise_sweep(case):
    if "transposed" in case.name:
        tiles = [(*tile, threads) for tile in [(32, 64), (64, 64), (64, 128), (128, 64)] for threads in (128, 256)]
        return Sweep(case, [(pointwise, "square_tile")], tiles, lambda c, *_: pointwise.Tile(*c))
    tiles = [(1, elements * threads, threads) for elements in (4, 8, 16) for threads in (128, 256)]
    return Sweep(case, [(pointwise, "linear_tile")], tiles, lambda c, *_: pointwise.Tile(*c))


def matrix(make, width):
    return make(2**25 // width // (2 if make is fp32 else 1), width)


WIDTHS = (128, 192, 384, 768, 1536, 4096, 1001, 3001, 5001, 5120, 8192, 12288)
MATRICES = [*(matrix(bf16, width) for width in WIDTHS), *(matrix(fp32, width) for width in (256, 1024, 4096))]
GROUPED = [
    *(bf16(128, channels, side, side) for channels, side in ((256, 28), (512, 28), (256, 14), (1024, 14), (2048, 7))),
    *(bf16(128, 64, 56, 56), bf16(128, 256, 27, 27), fp32(128, 512, 14, 14)),
]

SWEEPS = [
    *(backward_sweep(x) for x in MATRICES),
    *(forward_sweep(x) for x in [*MATRICES, matrix(bf16, 32768), bf16(128, 96, 56, 56, layout=(0, 2, 3, 1))]),
    forward_sweep(bf16(128, 384, 28, 28, layout=(0, 2, 3, 1))),
    row_sums_sweep(*named("layer_norm_backward bf16 1024x32768")),
    split_sweep(*named("layer_norm fp32 24x"), split_forward),
    *group_split_sweeps(cases.instance_norm, fp32(16, 64, 256, 256)),
    *group_split_sweeps(cases.group_norm, bf16(8, 320, 128, 128)),
    *group_split_sweeps(cases.group_norm, bf16(2, 512, 256, 256)),
    *group_sweeps(cases.instance_norm, fp16(32, 256, 32, 32)),
    *group_sweeps(cases.instance_norm, bf16(256, 2048, 7, 7)),
    *(sweep for x in GROUPED for sweep in group_sweeps(cases.group_norm, x)),
    *(sweep for width in (512, 1024, 3072) for sweep in gating_sweeps(matrix(bf16, width))),
    reduction_sweep("sum bf16 16384x4096 over [0]", (32, 64, 256)),
    reduction_sweep("sum bf16 32768x768 over [0]", (32, 64, 256)),
    reduction_sweep("sum bf16 64x512x2048", (64, 256)),
    reduction_sweep("sum bf16 2048x50257", (64, 256, 1024)),
    reduction_sweep("sum bf16 4096x768", (32, 64)),
    reduction_sweep("sum bf16 16384x4096 over [1]", (256, 1024, 4096)),
    reduction_sweep("sum bf16 64x256x56x56", (16384,)),
    reduction_sweep("sum fp32 8192x8192", (16384,)),
    reduction_sweep("sum fp32 8x32x2048x128", (32, 64, 128)),
    reduction_sweep("sum bf16 4194304x16 over [0]", (16,)),
    reduction_sweep("sum bf16 4194304x16 over [1]", (16,)),
    *(pointwise_sweep(case) for case in named("add ")[:6]),
]
