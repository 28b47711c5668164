"""Cases for RMS norm and its backward."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.verify.cases.layer_norm import NAN
from tests.verify.compare import Case, gradients
from tests.verify.inputs import DENSE, FLOATS, TRANSPOSED, Input, optional_leaf, short_name

FORWARD, BACKWARD = HITS = "_fused_rms_norm", "_fused_rms_norm_backward"
HEAD_ORDERS = [(0, 2, 1, 3), (1, 0, 2, 3)]


def forward_and_backward(x, normalized_shape, weight, eps, upstream):
    y = F.rms_norm(x, normalized_shape, weight, eps)
    results = gradients(y, (x, weight), upstream)
    # PyTorch has no CPU backward kernel whose strides could be matched: there they come from a chain of other ops.
    return y, [result.clone(memory_format=torch.contiguous_format) for result in results] if x.is_cpu else results


def rms(name, shape, dtype=float32, *, dims=1, eps=1e-5, x=DENSE, weight=DENSE, upstream=DENSE, **marks):
    """Both passes over the last `dims` dimensions. The tensors are given as options for `Input`, or None."""
    x, weight = optional_leaf(shape, dtype, x), optional_leaf(shape[-dims:], dtype, weight)
    args = (x, shape[-dims:], weight, eps, Input(shape, dtype, **upstream))
    return Case(f"rms_norm {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return rms(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


def saved(dtype):
    args = (Input((37, 768), dtype), (768,), Input((768,), dtype), 1e-5)
    return Case(f"rms_norm statistics {short_name(dtype)}", (FORWARD,), torch.ops.aten._fused_rms_norm, args)


def per_head(shape, order, **marks):
    return rms(f"{shape} gradient permuted {order}", shape, bfloat16, upstream={"order": order}, **marks)


CASES = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(saved(dtype) for dtype in (float32, bfloat16)),
    *(sized(shape, edge=True) for shape in [(301, 7), (67, 100), (2, 33_001)]),
    sized((7, 5001), bfloat16, edge=True),
    sized((5, 8192), bfloat16),
    rms("rank 1", (100,)),
    rms("rank 3", (52, 7, 64)),
    rms("over two dims", (5, 3, 8, 16), dims=2),
    rms("no weight", (67, 100), weight=None),
    rms("frozen input", (67, 100), x={"grad": False}),
    rms("frozen weight", (67, 100), weight={"grad": False}),
    rms("eps None", (67, 100), eps=None),
    rms("eps 0.1", (67, 100), eps=0.1),
    rms("eps in fp64", (37, 768), float64, x={"std": 1e-3}),
    rms("transposed", (67, 100), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}),
    rms("gradient of a sum, strided weight", (67, 100), weight={"steps": (2,)}, upstream={"steps": (0, 0)}),
    *(per_head((2, 4, 3, 8), order, edge=True) for order in HEAD_ORDERS),
    rms("a mean that must not be removed", (67, 100), x={"mean": 3.0}),
    rms("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    rms("a row of zeros", (67, 100), x={"put": ((3, 0.0),)}),
    rms("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    rms("bf16 weight gradient over many rows", (4096, 32), bfloat16, x={"mean": 1.0}, upstream={"mean": 1.0}),
    *(sized(shape, bfloat16, gpu=True) for shape in [(4096, 4096), (16384, 128), (100, 151_552)]),
    *(per_head((4, 2048, 16, 128), order, gpu=True) for order in HEAD_ORDERS),
]
