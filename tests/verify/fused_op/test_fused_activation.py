"""The activation behind `fuse`, with or without a second factor."""

import math

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import bf16
from tests.verify.fused_op.both_passes import both_passes, fused_benchmark
from tests.verify.inputs import DENSE, FROZEN, TRANSPOSED, Input, optional_leaf, short_name
from xpu_extension._custom_ops.activation import Form, activation

FORMS = Form("linear", 1.702), Form("cubic", 1.5957691216057308, 0.07135481627260025), Form("normal")


def gated(name, form, shape=(37, 131), dtype=float32, *, result=None, x=DENSE, up=DENSE, upstream=DENSE, **marks):
    tensors = optional_leaf(shape, dtype, {"std": 3.0, **x}), optional_leaf(shape, dtype, up)
    upstream, result = Input(shape, result or dtype, **upstream), result or dtype

    def function(x, up, result):
        return activation(x, up, form, result)

    return both_passes("fused_activation", f"{form.name} {name}", function, tensors, upstream, result, **marks)


CASES = [
    *(gated(short_name(dtype), form, dtype=dtype) for form in FORMS for dtype in (float32, bfloat16)),
    *(gated("alone", form, dtype=float16, up=None) for form in FORMS),
    gated("float64", FORMS[1], dtype=float64),
    gated("bf16 to fp32", FORMS[1], dtype=bfloat16, result=float32, up=None),
    gated("halves of rows", FORMS[0], x={"pad": 131}, up={"pad": 131, "offset": 131}, edge=True),
    gated("transposed gradient", FORMS[0], upstream={"order": TRANSPOSED}),
    gated("gradient of a sum", FORMS[0], x=FROZEN, upstream={"steps": (0, 0)}),
    gated("large", FORMS[0], (4096, 4096), bfloat16, gpu=True),
]

TANH_SCALE = math.sqrt(2 / math.pi)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(TANH_SCALE * (x + 0.044715 * x.pow(3))))


def fused_tanh_gelu(x):
    return activation(x, None, Form("cubic", 2 * TANH_SCALE, 2 * TANH_SCALE * 0.044715), x.dtype)


def gated_silu(gate, up):
    return F.silu(gate) * up


def fused_gated_silu(gate, up):
    return activation(gate, up, Form("linear", 1.0), gate.dtype)


BENCHMARKS = [
    fused_benchmark(tanh_gelu, fused_tanh_gelu, "fused_activation", bf16(16384, 3072)),
    fused_benchmark(gated_silu, fused_gated_silu, "fused_activation", bf16(8192, 8192), bf16(8192, 8192), moved=8),
]
