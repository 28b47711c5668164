"""The pointwise engine's tiles, where a side of the transpose is no power of two."""

import math

import pytest
from torch import bfloat16

from tests.benchmark.case import bf16
from tests.verify.base_op.movement.test_copy import contiguous_benchmark, make_contiguous
from tests.verify.compare import Case, check, each
from tests.verify.inputs import Input, meta


def transposes(batch, length, **marks):
    inputs = [Input((batch, *sides), bfloat16, order=(0, 2, 1)) for sides in [(80, length), (length, 80)]]
    return [Case(f"contiguous {x.shape}", ("copy_",), make_contiguous, (x,), exact=True, **marks) for x in inputs]


CASES = transposes(64, 1000, gpu=True)

BENCHMARKS = [
    contiguous_benchmark("weak", bf16(8, 2048, 32, 80, layout=order)) for order in [(0, 2, 1, 3), (0, 2, 3, 1)]
]


def sweeps():
    from tests.benchmark.tuning import candidates
    from xpu_extension.ops.engines import pointwise

    yield candidates.linear_sweep(BENCHMARKS[0])
    sides = [(16, 256), (32, 128), (32, 256), (64, 64), (64, 128)]
    tiles = sorted(
        {pointwise.Tile(*pair, threads) for side in sides for pair in (side, side[::-1]) for threads in (128, 256)}
    )
    shapes = [(256, 2048, 80), (256, 80, 2048), (256, 2048, 96)]
    for case in [BENCHMARKS[1], *(contiguous_benchmark("", bf16(*shape, layout=(0, 2, 1))) for shape in shapes)]:
        yield candidates.Sweep(case, [(pointwise, "square_tile")], tiles)


@pytest.mark.parametrize("side", [24, 32, 72, 80, 96, 160])
def test_few_lanes_are_idle(side):
    from tests.plans import plans_of

    for x in (meta(256, 2048, side), meta(256, side, 2048)):
        ((launch,),) = [plan.launches for plan in plans_of(make_contiguous, (x.mT,))]
        tile = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))["TILE"]
        assert x.numel() >= 0.75 * math.prod(launch.grid) * tile.rows * tile.columns


@each(transposes(2, 250, edge=True))
def test_oblong_tiles_overhang_both_sides(case, device, monkeypatch):
    monkeypatch.setattr("xpu_extension.ops.engines.pointwise.LARGE", 0)
    check(case, device)
