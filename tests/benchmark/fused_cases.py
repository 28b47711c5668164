"""Benchmark cases for the ops behind `fuse`, each against the expression that models spell out."""

import math

import torch
import torch.nn.functional as F

from tests.benchmark.case import Benchmark, Operand, bf16, maker, training
from xpu_extension._custom_ops.activation import Form, activation
from xpu_extension._custom_ops.norms import channels_last_norm, row_norm

EPS, TANH_SCALE = 1e-5, math.sqrt(2 / math.pi)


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


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(TANH_SCALE * (x + 0.044715 * x.pow(3))))


def fused_tanh_gelu(x):
    return activation(x, None, Form("cubic", 2 * TANH_SCALE, 2 * TANH_SCALE * 0.044715), x.dtype)


def gated_silu(gate, up):
    return F.silu(gate) * up


def fused_gated_silu(gate, up):
    return activation(gate, up, Form("linear", 1.0), gate.dtype)


def group_norm(x, weight, bias):
    return F.group_norm(x, math.gcd(32, x.shape[1]), weight, bias, EPS)


def fused_group_norm(x, weight, bias):
    return channels_last_norm(x, weight, bias, EPS, x.dtype, math.gcd(32, x.shape[1]))


def _both_passes(run, fused, op: str, x: Operand, *others: Operand, moved=5) -> Benchmark:
    forward = Benchmark(f"{run.__name__} {x}", "fused", maker(x, *others), run, (op,), 0, fused)
    return training(forward, f"{op}_backward", moved * x.nbytes)


def group_norm_case(*shape: int) -> Benchmark:
    x, channel = bf16(*shape, layout="channels_last"), bf16(shape[1])
    return _both_passes(group_norm, fused_group_norm, "channels_last_norm", x, channel, channel)


IMAGES = (128, 256, 56, 56), (128, 1024, 14, 14), (8, 320, 128, 128)
CASES = [
    _both_passes(rms_norm, fused_rms_norm, "fused_norm", bf16(16384, 2048), bf16(2048)),
    _both_passes(
        channels_first_norm, fused_channels_first_norm, "fused_norm", bf16(32, 256, 64, 64), bf16(256), bf16(256)
    ),
    _both_passes(tanh_gelu, fused_tanh_gelu, "fused_activation", bf16(16384, 3072)),
    _both_passes(gated_silu, fused_gated_silu, "fused_activation", bf16(8192, 8192), bf16(8192, 8192), moved=8),
    *(group_norm_case(*shape) for shape in IMAGES),
]
