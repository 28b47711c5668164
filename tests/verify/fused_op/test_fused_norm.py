"""The norm over one dimension behind `fuse`."""

import torch
from torch import bfloat16, float32

from tests.benchmark.case import EPS, bf16
from tests.verify.fused_op.both_passes import fused_benchmark, norm_case
from tests.verify.inputs import CHANNELS_LAST, FLOATS, FP32, FROZEN
from xpu_extension._custom_ops.norms import row_norm

LAST = {"order": CHANNELS_LAST}


def rows(name, shape, dtype=float32, dim=1, centre=False, plus_one=False, **options):
    return norm_case("fused_norm", row_norm, name, shape, dtype, dim, (dim, centre, plus_one), **options)


CASES = [
    *(rows("rms", (37, 768), dtype, bias=None) for dtype in FLOATS),
    rows("1 + weight", (37, 768), bfloat16, plus_one=True, bias=None),
    rows("centred, odd", (19, 1001), centre=True, edge=True),
    rows("no parameters", (37, 100), centre=True, weight=None, bias=None),
    rows("frozen input", (37, 100), x=FROZEN),
    rows("fp32 weight and result", (19, 1001), bfloat16, result=float32, weight=FP32, bias=None),
    rows("half weight and result", (19, 1001), result=bfloat16, weight={"dtype": bfloat16}, bias=None),
    rows("transposed heads", (2, 4, 9, 64), bfloat16, 3, x={"order": (0, 2, 1, 3)}, bias=None),
    rows("channels first", (2, 96, 7, 9), centre=True, edge=True),
    rows("channels first on channels_last", (2, 96, 7, 9), bfloat16, centre=True, x=LAST, upstream=LAST),
    rows("many channels first", (1, 1100, 8, 8), bfloat16, centre=True),
    rows("wide", (2, 33001), bfloat16, result=float32, weight=FP32, bias=None),
    rows("large", (4096, 4096), bfloat16, result=float32, weight=FP32, bias=None, gpu=True),
    rows("large, channels first", (8, 256, 64, 64), bfloat16, centre=True, gpu=True),
]


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def fused_rms_norm(x, weight):
    return row_norm(x, weight, None, EPS, x.dtype, x.dim() - 1, False, False)


def channels_first_norm(x, weight, bias):
    deviations = x - x.mean(1, keepdim=True)
    n = deviations / torch.sqrt(deviations.pow(2).mean(1, keepdim=True) + EPS)
    return weight[:, None, None] * n + bias[:, None, None]


def fused_channels_first_norm(x, weight, bias):
    return row_norm(x, weight, bias, EPS, x.dtype, 1, True, False)


BENCHMARKS = [
    fused_benchmark(rms_norm, fused_rms_norm, "fused_norm", bf16(16384, 2048), bf16(2048)),
    fused_benchmark(
        channels_first_norm, fused_channels_first_norm, "fused_norm", bf16(32, 256, 64, 64), bf16(256), bf16(256)
    ),
]
