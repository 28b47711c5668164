"""Cases for the fused op without dropout."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32

import xpu_extension
from tests.verify.cases.layer_norm import NAN
from tests.verify.compare import Case, gradients
from tests.verify.inputs import DENSE, FLOATS, TRANSPOSED, Input, optional_leaf, short_name

FORWARD, BACKWARD = HITS = "norm_multiply_dropout", "norm_multiply_dropout_backward"
FROZEN, FP32 = {"grad": False}, {"dtype": float32}


def composed(x, u, weight, bias, eps=1e-5):
    """What the op fuses, in PyTorch's own ops."""
    if weight is not None and weight.dtype != x.dtype:
        # Layer norm on a GPU refuses fp32 parameters for a half input.
        return F.layer_norm(x.to(weight.dtype), x.shape[-1:], weight, bias, eps).to(x.dtype) * u
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps) * u


def forward_and_backward(x, u, weight, bias, eps, upstream):
    """The op inside a block. Outside one a GPU would still run its kernels, so the baseline is composed."""
    enabled = xpu_extension.is_enabled()
    y = (xpu_extension.norm_multiply_dropout if enabled else composed)(x, u, weight, bias, eps)
    results = [y, *gradients(y, (x, u, weight, bias), upstream)]
    return results if enabled else [result.clone(memory_format=torch.contiguous_format) for result in results]


def fused(name, shape, dtype=float32, *, eps=1e-5, x=DENSE, u=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes. The five tensors are given as options for `Input`, or None."""
    inputs = (optional_leaf(shape, dtype, options) for options in (x, u))
    parameters = (optional_leaf(shape[-1:], dtype, options) for options in (weight, bias))
    args = (*inputs, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"norm_multiply_dropout {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return fused(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


CASES = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(sized(shape, edge=True) for shape in [(301, 7), (67, 100), (2, 33_001)]),
    sized((5, 8192), bfloat16),
    fused("rank 1", (100,)),
    fused("rank 4", (2, 5, 7, 100)),
    fused("weight only", (67, 100), bias=None),
    fused("bias only", (67, 100), weight=None),
    fused("no parameters", (67, 100), weight=None, bias=None),
    fused("gradient of u alone", (67, 100), x=FROZEN, weight=FROZEN, bias=FROZEN),
    fused("frozen inputs", (67, 100), x=FROZEN, u=FROZEN),
    fused("bf16 with fp32 parameters", (37, 768), bfloat16, weight=FP32, bias=FP32),
    fused("eps 0.1", (67, 100), eps=0.1),
    fused("u split from a wider tensor", (37, 768), bfloat16, u={"pad": 2304, "offset": 768}),
    fused("strided", (67, 100), x={"order": TRANSPOSED}, u={"steps": (1, 2)}, weight={"steps": (2,)}, edge=True),
    fused("expanded u, gradient of a sum", (67, 100), u={"steps": (0, 1)}, upstream={"steps": (0, 0)}),
    fused("mean 100, deviation 0.01", (600, 100), x={"mean": 100.0, "std": 0.01}),
    fused("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    fused("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    fused("bf16 parameter gradients over many rows", (4096, 32), bfloat16, u={"mean": 1.0}, upstream={"mean": 1.0}),
    *(sized(shape, bfloat16, gpu=True) for shape in [(16384, 768), (1_000_003, 32)]),
]
