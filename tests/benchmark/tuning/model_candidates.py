"""What the sweep tries for softmax, cross entropy and data movement."""

import itertools

from tests.benchmark import fused_cases
from tests.benchmark import model_cases as cases
from tests.benchmark.case import DTYPES, bf16, fp32
from tests.benchmark.cases import sum_case
from tests.benchmark.tuning.candidates import Sweep, matrix, row_tiles
from xpu_extension.ops.core.addressing import cdiv
from xpu_extension.ops.engines import pointwise, reduction
from xpu_extension.ops.engines.pointwise import Tile
from xpu_extension.ops.engines.rows import RowTile
from xpu_extension.ops.engines.split_rows import SplitTile
from xpu_extension.ops.loss import cross_entropy_backward
from xpu_extension.ops.movement import multi_copy
from xpu_extension.ops.norm import channels_last_norm
from xpu_extension.ops.softmax import row_kernel, split_kernel


def softmax_passes(x):
    backward = cases.pointwise_case("", "_softmax_backward_data", x, x, constants=(-1, DTYPES[x.dtype]))
    return cases.softmax_cases("", x)[0], backward


def row_sweeps(x):
    width = x.sizes[-1]
    if width % 8 and width < 256:
        shapes = itertools.product((8, 16, 32), (64, 128), (1, 2, 4, 8))
        tiles = [
            RowTile(threads // lanes * rows, lanes, threads, cdiv(width, lanes)) for lanes, threads, rows in shapes
        ]
        tiles = [tile for tile in tiles if 6 <= tile.rows * width / tile.threads <= 32]
    else:
        tiles = [tile for tile in row_tiles(x, (1.5, 8)) if tile.rows == 1 or tile.threads == 128]
    return [Sweep(case, [(row_kernel, "softmax_tile")], tiles) for case in softmax_passes(x)]


def stream_sweep(case, whole=False):
    shapes = itertools.product((128, 256, 512), (2, 4, 8), (2**20,) if whole else (1, 2, 4, 8))
    tiles = [SplitTile(*shape) for shape in shapes if whole or 4 <= shape[1] * shape[2] <= 32]
    return Sweep(case, [(split_kernel, "stream_tile")], [*tiles, SplitTile(1024, 4, 2**20)])


def loss_sweeps(x):
    forward, both = cases.cross_entropy_cases("", x)
    vector = 16 // DTYPES[x.dtype].itemsize
    tiles = [Tile(1, threads * vectors * vector, threads) for threads in (128, 256) for vectors in (1, 2, 4)]
    return (
        stream_sweep(forward, True),
        stream_sweep(both),
        Sweep(both, [(cross_entropy_backward, "gradient_tile")], tiles),
    )


def linear_sweep(case, module=pointwise, name="linear_tile"):
    tiles = [Tile(1, elements * threads, threads) for elements in (4, 8, 16, 32) for threads in (128, 256)]
    return Sweep(case, [(module, name)], tiles)


def transposing_sweep(case):
    sides = [pair for pair in itertools.product((16, 32, 64, 128, 256), repeat=2) if 2048 <= pair[0] * pair[1] <= 8192]
    return Sweep(case, [(pointwise, "square_tile")], [Tile(*pair, threads) for pair in sides for threads in (128, 256)])


def pixel_sweep(case):
    shapes = itertools.product((64, 128, 256), (1, 2), (128, 256), (1, 3, 4))
    tiles = [
        RowTile(8 * vectors * threads // lanes, lanes, threads, stages=stages)
        for lanes, vectors, threads, stages in shapes
    ]
    return Sweep(case, [(channels_last_norm, "pixel_tile")], tiles)


def short_sum_sweep(x):
    shapes = itertools.product((64, 128, 256, 512, 1024), (4, 8, 16, 32), (64, 128), (1, 3))
    tiles = [reduction.Tile(*shape[:3], 1, shape[3]) for shape in shapes if 16 <= shape[0] * shape[1] / shape[2] <= 64]
    return Sweep(sum_case("", x, [1]), [(reduction, "first_tile")], tiles)


PLANES = [(128, 128, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14), (256, 2048, 7, 7)]
WIDE = bf16(256, 262144), bf16(2048, 32768), fp32(1024, 32000)
SHORT_SUMS = bf16(63140, 40, 8), bf16(595, 168, 184), bf16(2123, 8, 288), bf16(64, 197, 768), fp32(2844, 17, 171)
SWEEPS = [
    *(pixel_sweep(fused_cases.group_norm_case(*shape)) for shape in fused_cases.IMAGES),
    *map(short_sum_sweep, SHORT_SUMS),
    *(sweep for x in (fp32(4096, 50257), bf16(4096, 128256), bf16(8192, 30522)) for sweep in loss_sweeps(x)),
    *(
        sweep
        for width in (49, 100, 197, 128, 1024, 1025, 4096, 5001, 8192)
        for sweep in row_sweeps(matrix(bf16, width))
    ),
    *(sweep for width in (49, 1024, 8192) for sweep in row_sweeps(matrix(fp32, width))),
    *(stream_sweep(case) for x in WIDE for case in softmax_passes(x)),
    *(
        linear_sweep(case, multi_copy, "slice_tile")
        for case in [*cases.CASES, *cases.OTHER_CASES]
        if case.overloads[0] in ("cat", "roll")
    ),
    *(
        linear_sweep(case)
        for case in [*cases.CASES, *cases.OTHER_CASES]
        if case.name.startswith(("cast", "gelu", "silu", "contiguous bf16 8x"))
    ),
    *(transposing_sweep(cases.contiguous_case("", bf16(*shape, layout="channels_last"))) for shape in PLANES),
    *(transposing_sweep(cases.contiguous_case("", bf16(*shape, layout=(0, 2, 3, 1)))) for shape in PLANES),
]
