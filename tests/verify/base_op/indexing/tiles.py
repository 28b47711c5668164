"""The tiles worth timing for the indirect engine and for the sums of segments."""

import itertools

from tests.benchmark.tuning.candidates import Sweep
from xpu_extension.ops.engines import indirect, segments
from xpu_extension.ops.engines.indirect import Tile


def wide_row_sweep(case):
    """For rows of 256 fp32 elements."""
    bands = itertools.product((16, 32, 64, 128), (1024, 2048), (False, True))
    tiles = [Tile(area // columns, columns, 128, True, streams) for columns, area, streams in bands]
    tiles += [Tile(4, 256, 128, streams=streams) for streams in (False, True)]
    return Sweep(case, [(indirect, "row_tile")], tiles)


def narrow_row_sweep(case, width):
    shapes = (128, 128), (256, 128), (512, 128), (1024, 128), (512, 256)
    tiles = [Tile(rows, width, threads, streams=streams) for rows, threads in shapes for streams in (False, True)]
    return Sweep(case, [(indirect, "row_tile")], tiles)


def shared_index_sweep(case):
    shapes = itertools.product((8, 16, 32), (64, 128, 256, 512), (64, 128, 256))
    tiles = [Tile(*shape) for shape in shapes if 16 <= shape[0] * shape[1] // shape[2] <= 32]
    return Sweep(case, [(indirect, "element_tile")], tiles)


def chunk_sweep(case, vector):
    shapes = itertools.product((vector // 2, vector), (4, 8), (16, 32, 64))
    tiles = [segments.ChunkTile(1, 32 * each, unrolled, length, 32) for each, unrolled, length in shapes]
    return Sweep(case, [(segments, "chunk_tile")], tiles)
