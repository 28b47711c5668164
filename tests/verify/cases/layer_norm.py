"""Cases for layer norm and its backward."""

import itertools

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.verify.compare import Case, gradients
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, TRANSPOSED, Input, optional_leaf, short_name

NAN, INF = float("nan"), float("inf")
FORWARD, BACKWARD = "native_layer_norm", "native_layer_norm_backward"


def forward_and_backward(x, normalized_shape, weight, bias, eps, upstream):
    y, mean, rstd = torch.native_layer_norm(x, normalized_shape, weight, bias, eps)
    return y, mean, rstd, gradients(y, (x, weight, bias), upstream)


def norm(name, shape, dtype=float32, *, dims=1, eps=1e-5, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes over the last `dims` dimensions. The four tensors are given as options for `Input`, or None."""
    normalized_shape = shape[-dims:]
    parameters = (optional_leaf(normalized_shape, dtype, options) for options in (weight, bias))
    args = (optional_leaf(shape, dtype, x), normalized_shape, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"layer_norm {name}", (FORWARD, BACKWARD), forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return norm(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


def forward(name, x):
    width = x.shape[-1:]
    args = (x, width, Input(width, x.dtype), Input(width, x.dtype))
    return Case(f"layer_norm forward {name}", (FORWARD,), F.layer_norm, args)


def backward(mask, shape):
    """The backward op on its own, with the statistics that PyTorch's forward saved."""

    def build(device):
        upstream, x, weight, bias = (Input(size).build(device) for size in (shape, shape, shape[-1:], shape[-1:]))
        _, mean, rstd = torch.native_layer_norm(x, shape[-1:], weight, bias, 1e-5)
        return upstream, x, shape[-1:], mean, rstd, weight, bias, mask

    name = f"layer_norm backward {shape} mask {''.join(str(int(wanted)) for wanted in mask)}"
    return Case(name, (BACKWARD,), torch.ops.aten.native_layer_norm_backward, build)


WIDTHS = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(sized(shape, edge=True) for shape in [(5, 1), (301, 7), (1, 100), (67, 100), (9, 1025), (3, 8200), (2, 33_001)]),
    sized((301, 3), bfloat16),
    sized((7, 5001), bfloat16, edge=True),
    sized((1031, 16), bfloat16),
    sized((300, 128), float16),
    sized((9, 4096), bfloat16),
    sized((4, 4096)),
    sized((5, 8192), bfloat16),
    sized((3, 8192), float64),
    sized((9, 8208), bfloat16),
    sized((1, 32_768), bfloat16),
    sized((5, 32_784), float16),
    sized((2, 33_001), float64),
]

RANKS = [
    norm("rank 1", (100,)),
    norm("rank 3", (52, 7, 64)),
    norm("rank 5", (2, 3, 1, 5, 64)),
    norm("over two dims", (5, 3, 8, 16), dims=2),
    norm("over every dim", (3, 5, 7), dims=3),
]

OPTIONS = [
    norm("weight only", (67, 100), bias=None),
    norm("bias only", (67, 100), weight=None),
    norm("no parameters", (67, 100), weight=None, bias=None),
    norm("wide, no parameters", (2, 33_001), weight=None, bias=None),
    norm("frozen input", (67, 100), x={"grad": False}),
    norm("eps 0.1", (67, 100), eps=0.1),
    norm("eps 0", (67, 100), eps=0.0),
    norm("eps in fp64", (37, 768), float64, x={"std": 1e-3}),
    *(backward(mask, (67, 100)) for mask in itertools.product([False, True], repeat=3) if any(mask)),
    *(backward(mask, (2, 33_001)) for mask in [(True, False, False), (False, True, False), (False, False, True)]),
]

LAYOUTS = [
    norm("transposed input", (67, 100), x={"order": TRANSPOSED}, edge=True),
    norm("transposed gradient", (67, 100), upstream={"order": TRANSPOSED}),
    norm("gradient of a sum", (67, 100), upstream={"steps": (0, 0)}),
    norm("gradient of a mean over rows", (67, 100), upstream={"steps": (0, 1)}),
    norm("expanded input", (67, 100), x={"steps": (0, 1)}),
    norm("every second column", (67, 100), x={"steps": (1, 2)}, upstream={"steps": (2, 1)}),
    norm("strided parameters", (67, 100), weight={"steps": (2,)}, bias={"steps": (0,)}),
    norm("padded rows", (37, 768), bfloat16, x={"pad": 1}, upstream={"pad": 8}),
    norm("misaligned", (37, 768), bfloat16, x={"offset": 1}, weight={"offset": 3}, upstream={"offset": 5}, edge=True),
    norm("batch and sequence swapped", (5, 13, 64), x={"order": (1, 0, 2)}, upstream={"order": (2, 0, 1)}),
    norm("channels moved last", (2, 7, 9, 48), x={"order": (0, 3, 1, 2)}),
    norm("channels_last over three dims", (3, 6, 5, 7), dims=3, x={"order": CHANNELS_LAST}),
    norm("transposed parameters", (5, 8, 16), dims=2, weight={"order": TRANSPOSED}, bias={"order": TRANSPOSED}),
    norm("wide and transposed", (3, 33_001), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}),
]

VALUES = [
    # Rounding the mean moves a whole row at once, so these need many rows for a fair average.
    norm("mean 100, deviation 0.01", (600, 100), x={"mean": 100.0, "std": 0.01}),
    norm("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    norm("tiny values", (67, 100), x={"std": 1e-20}),
    norm("an outlier first in each row", (37, 768), x={"put": (((..., 0), 1000.0),)}),
    norm("bf16 parameter gradients over many rows", (4096, 32), bfloat16, upstream={"mean": 1.0}),
    norm("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    norm("nan in one gradient", (67, 100), upstream={"put": (((66, 99), NAN),)}),
    forward("inf in one row", Input((67, 100), put=(((3, 0), INF), ((5, 99), -INF)))),
    forward("nan in one wide row", Input((2, 33_001), put=(((0, 33_000), NAN),))),
]

LARGE = [
    *(
        sized(shape, bfloat16, gpu=True)
        for shape in [(16384, 768), (4096, 4096), (2048, 8192), (3001, 5001), (1201, 12_288), (500, 32_768)]
    ),
    sized((16384, 128), bfloat16, gpu=True),
    sized((131_072, 128), bfloat16, gpu=True),
    sized((401, 40_001), float16, gpu=True),
    sized((100, 151_552), bfloat16, gpu=True),
    sized((16384, 1024), gpu=True),
    sized((1024, 8192), gpu=True),
    sized((300, 33_001), gpu=True),
    sized((600, 4096), float64, gpu=True),
    sized((2, 4_200_001), gpu=True),
    sized((2_200_001, 8), gpu=True),
    norm("large transposed", (4096, 4096), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}, gpu=True),
    norm("large permuted", (8, 2048, 768), x={"order": (1, 0, 2)}, upstream={"steps": (0, 0, 0)}, gpu=True),
    norm("large mean 100, deviation 0.01", (1024, 4096), x={"mean": 100.0, "std": 0.01}, gpu=True),
    norm("wide mean 100, deviation 0.01", (300, 33_001), x={"mean": 100.0, "std": 0.01}, gpu=True),
]

CASES = WIDTHS + RANKS + OPTIONS + LAYOUTS + VALUES + LARGE
