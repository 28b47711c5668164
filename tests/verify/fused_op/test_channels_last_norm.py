"""The group norm behind `fuse` that keeps channels_last."""

import math

import torch.nn.functional as F
from torch import bfloat16, float16, float32

from tests.benchmark.case import EPS, Benchmark, bf16
from tests.verify.fused_op.both_passes import fused_benchmark, norm_case
from tests.verify.inputs import DENSE, FLOATS, FP32, FROZEN, NAN
from xpu_extension._custom_ops.norms import channels_last_norm


def images(name, shape, groups, dtype=float32, x=DENSE, upstream=None, **options):
    last = {"order": (0, *range(2, len(shape)), 1)}
    layouts = {"x": last | x, "upstream": last if upstream is None else upstream}
    return norm_case("channels_last_norm", channels_last_norm, name, shape, dtype, 1, (groups,), **layouts, **options)


SMALL = (3, 24, 7, 9)

CASES = [
    *(images("groups", SMALL, 4, dtype, edge=dtype == float32) for dtype in FLOATS),
    images("instances", SMALL, 24),
    images("one group", (2, 136, 20, 21), 1, bfloat16),
    images("odd channels, several stretches", (2, 10, 67, 69), 2, edge=True),
    images("groups wider than a tile", (2, 2100, 2, 3), 2),
    images("splits that exchange", (8, 16, 33, 33), 4),
    images("three launches", (1, 8, 50, 51), 2),
    images("volumes", (2, 8, 3, 5, 7), 2),
    images("no parameters", SMALL, 4, weight=None, bias=None),
    images("frozen input", SMALL, 4, x=FROZEN),
    images("frozen parameters", SMALL, 4, weight=FROZEN, bias=FROZEN),
    images("fp32 result", SMALL, 4, bfloat16, result=float32, weight=FP32, bias=FP32),
    images("contiguous gradient", SMALL, 4, upstream=DENSE),
    images("gradient of a sum", (2, 8, 40, 40), 2, upstream={"steps": (0, 0, 0, 0)}),
    images("mean 100, deviation 0.01", (20, 24, 7, 9), 4, x={"mean": 100.0, "std": 0.01}),
    images("fp16 whose squares overflow", SMALL, 4, float16, x={"std": 1000.0}),
    images("nan in one group", SMALL, 4, x={"put": (((1, 4, 2, 3), NAN),)}),
    images("large", (32, 256, 56, 56), 32, bfloat16, gpu=True),
    images("large planes", (1, 128, 512, 512), 32, gpu=True),
    images("small planes", (64, 2048, 7, 7), 32, bfloat16, gpu=True),
]


def group_norm(x, weight, bias):
    return F.group_norm(x, math.gcd(32, x.shape[1]), weight, bias, EPS)


def fused_group_norm(x, weight, bias):
    return channels_last_norm(x, weight, bias, EPS, x.dtype, math.gcd(32, x.shape[1]))


def group_norm_benchmark(*shape: int) -> Benchmark:
    x, channel = bf16(*shape, layout="channels_last"), bf16(shape[1])
    return fused_benchmark(group_norm, fused_group_norm, "channels_last_norm", x, channel, channel)


BENCHMARKS = [group_norm_benchmark(*shape) for shape in [(128, 256, 56, 56), (128, 1024, 14, 14), (8, 320, 128, 128)]]


def sweeps():
    from tests.benchmark.tuning import candidates

    return [sweep for case in BENCHMARKS[:2] for sweep in candidates.column_sweeps(case, ["whole_tile"])]
