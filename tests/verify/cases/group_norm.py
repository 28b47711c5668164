"""Cases for group norm and its backward."""

import math

import torch
from torch import bfloat16, float16, float32, float64

from tests.verify.cases.layer_norm import NAN
from tests.verify.compare import Case, gradients
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, Input, optional_leaf, short_name

FORWARD, BACKWARD = HITS = "native_group_norm", "native_group_norm_backward"
SMALL = (3, 12, 7, 9)
FROZEN = {"grad": False}


def forward_and_backward(x, groups, weight, bias, eps, upstream):
    y = torch.group_norm(x, groups, weight, bias, eps)
    return y, gradients(y, (x, weight, bias), upstream)


def group(name, shape, groups, dtype=float32, *, eps=1e-5, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes. The four tensors are given as options for `Input`, or None."""
    parameters = (optional_leaf(shape[1:2], dtype, options) for options in (weight, bias))
    args = (optional_leaf(shape, dtype, x), groups, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"group_norm {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, groups, dtype=float32, **marks):
    return group(f"{shape} in {groups} {short_name(dtype)}", shape, groups, dtype, **marks)


def saved(dtype):
    parameter = Input(SMALL[1:2], dtype)
    args = (Input(SMALL, dtype), parameter, parameter, *SMALL[:2], math.prod(SMALL[2:]), 4, 1e-5)
    return Case(f"group_norm statistics {short_name(dtype)}", (FORWARD,), torch.native_group_norm, args)


CASES = [
    *(sized(SMALL, 4, dtype, edge=dtype == float32) for dtype in FLOATS),
    *(saved(dtype) for dtype in (float32, bfloat16)),
    sized((1, 48, 32, 32), 16),
    sized((37, 60), 3, edge=True),
    sized((3, 10, 33), 1),
    sized((2, 6, 3, 5, 7), 6),
    sized((2, 64, 14, 14), 2, bfloat16, edge=True),
    sized((2, 128, 7, 7), 2, bfloat16),
    sized((2, 6, 28, 28), 2),
    sized((2, 6, 27, 27), 2),
    sized((301, 8, 2, 2), 2, bfloat16),
    sized((2, 8, 64, 64), 2, bfloat16),
    sized((2, 10, 67, 69), 2, edge=True),
    sized((1, 2, 301, 303), 1, float16, edge=True),
    sized((2, 700, 6, 6), 1, edge=True),
    sized((2, 36_000), 1, bfloat16),
    group("large groups, no parameters", (2, 10, 67, 69), 2, weight=None, bias=None),
    group("large groups, gradient of a sum", (2, 10, 67, 69), 2, upstream={"steps": (0, 0, 0, 0)}),
    group("medium groups, gradient of a sum", (2, 4, 40, 40), 2, upstream={"steps": (0, 0, 0, 0)}),
    group("weight only", SMALL, 4, bias=None),
    # PyTorch cannot give the gradient of a bias that has no weight.
    group("bias only", SMALL, 4, weight=None, bias=FROZEN),
    group("no parameters", SMALL, 4, weight=None, bias=None),
    group("frozen input", SMALL, 4, x=FROZEN),
    group("frozen weight", SMALL, 4, weight=FROZEN),
    group("large groups, frozen input", (2, 10, 67, 69), 2, x=FROZEN),
    group("eps 0.1", SMALL, 4, eps=0.1),
    group("channels_last", SMALL, 4, x={"order": CHANNELS_LAST}),
    group("strided input and gradient", SMALL, 4, x={"steps": (1, 1, 1, 2)}, upstream={"order": (3, 1, 0, 2)}),
    group("gradient of a sum", SMALL, 4, upstream={"steps": (0, 0, 0, 0)}),
    group("strided parameters", SMALL, 4, weight={"steps": (2,)}, bias={"steps": (3,)}),
    group("mean 100, deviation 0.01", (50, 12, 7, 9), 4, x={"mean": 100.0, "std": 0.01}),
    group("fp16 whose squares overflow", SMALL, 4, float16, x={"std": 1000.0}),
    group("nan in one group", SMALL, 4, x={"put": (((1, 4, 2, 3), NAN),)}),
    sized((8, 320, 64, 64), 32, float16, gpu=True),
    sized((32, 256, 14, 14), 32, bfloat16, gpu=True),
    sized((1, 32, 512, 512), 4, gpu=True),
    sized((2, 600, 96, 96), 1, bfloat16, gpu=True),
    sized((2, 8, 300, 300), 2, float64, gpu=True),
    sized((70_001, 8, 3, 3), 2, gpu=True),
    sized((4, 40_000), 2, gpu=True),
]
