"""gelu, silu and relu's backward. Add's cases cover the layouts of the engine that they share."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float16, float32, float64, int8, int32

from tests.benchmark.case import FEATURE_MAPS, HIDDEN, bf16, pointwise_benchmark
from tests.verify.compare import Case, check, check_declined, check_rejected, each, gradients
from tests.verify.inputs import (
    CHANNELS_LAST,
    DENSE,
    FLOATS,
    INF,
    NAN,
    TRANSPOSED,
    Input,
    leaf,
    listed,
    optional_leaf,
    short_name,
    vector,
)
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_layout, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

GELU, SILU, THRESHOLD = ("gelu", "gelu_backward"), ("silu", "silu_backward"), ("threshold_backward",)
ACTIVATIONS = {
    "gelu": (GELU, F.gelu),
    "tanh gelu": (GELU, functools.partial(F.gelu, approximate="tanh")),
    "silu": (SILU, F.silu),
    "relu": (THRESHOLD, F.relu),
}
SMOOTH = ("gelu", "tanh gelu", "silu")


def activation(op, name, shape=(1031,), dtype=float32, *, x=DENSE, upstream=DENSE, **marks):
    """Both passes. The two tensors are given as options for `Input`."""
    hits, function = ACTIVATIONS[op]

    def call(x, upstream):
        y = function(x)
        return y, gradients(y, (x,), upstream)

    args = optional_leaf(shape, dtype, {"std": 2.0, **x}), Input(shape, dtype, **upstream)
    return Case(f"{op} {name}", hits, call, args, exact=op == "relu", **marks)


def at(op, name, values, dtype=float32, **marks):
    x = {"put": tuple(enumerate(values))}
    return activation(op, f"{name} {short_name(dtype)}", (len(values),), dtype, x=x, **marks)


def silu_(name, x, **marks):
    return Case(f"silu_ {name}", ("silu_",), functools.partial(F.silu, inplace=True), (x,), **marks)


def threshold_backward(name, upstream, x, threshold):
    args = upstream, x, threshold
    return Case(f"threshold_backward {name}", THRESHOLD, torch.ops.aten.threshold_backward, args, exact=True)


SPECIAL_VALUES = [0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0, INF, -INF, NAN]
TAILS = [sign * magnitude for sign in (1, -1) for magnitude in (4.0, 6.0, 10.5, 13.0, 15.5, 30.0, 89.0, 104.0, 750.0)]

VALUES = [
    *(activation(op, short_name(dtype), dtype=dtype) for op in ACTIVATIONS for dtype in FLOATS),
    *(activation(op, "near zero", x={"std": 1e-4}) for op in SMOOTH),
    *(activation(op, "below zero", x={"mean": -3.0, "std": 0.5}) for op in SMOOTH),
    *(at(op, "far from zero", TAILS, dtype) for op in SMOOTH for dtype in (float32, bfloat16, float64)),
    *(at(op, "whose cube overflows", [6e4, -6e4, 300.0, -300.0, 41.0], float16) for op in SMOOTH),
    *(at(op, "huge", [1e15, -1e15, 1e30, -1e30, 1.0]) for op in SMOOTH),
    *(at(op, "special values", SPECIAL_VALUES, float64) for op in ACTIVATIONS),
    # On the CPU, PyTorch hands this gelu to oneDNN, which gives NaN for inf.
    *(at(op, "special values", SPECIAL_VALUES, gpu=op == "gelu") for op in ACTIVATIONS),
    activation("relu", "with inf and nan upstream", upstream={"put": ((slice(20), INF), (slice(20, 40), NAN))}),
    threshold_backward("at the threshold", Input((5,)), listed([0.25, 0.5, 0.75, NAN, -INF]), 0.5),
    threshold_backward("that bf16 rounds up", Input((3,), bfloat16), listed([0.298, 0.3, 0.303], bfloat16), 0.3),
    threshold_backward("in fp64", Input((3,), float64), listed([0.1, 0.1 + 1e-12, 0.1 - 1e-12], float64), 0.1),
    threshold_backward("on integers", Input((3,), int32), listed([2**24, 2**24 + 1, 2**24 + 2], int32), 2**24 + 1),
    threshold_backward("of mixed dtypes", vector(), vector(bfloat16), 0),
    silu_("fp32", vector()),
    silu_("bf16", vector(bfloat16)),
]

IMAGES = (2, 10, 7, 9)
LAYOUTS = [
    *(activation(op, "channels_last input", IMAGES, x={"order": CHANNELS_LAST}) for op in ("gelu", "silu", "relu")),
    *(activation(op, "transposed gradient", (67, 131), upstream={"order": TRANSPOSED}) for op in ("gelu", "relu")),
    activation("tanh gelu", "gradient of a sum", (37, 65), upstream={"steps": (0, 0)}),
    activation("silu", "half of each row", (37, 64), bfloat16, x={"pad": 64, "offset": 64}, edge=True),
    activation("relu", "gradient of a pooling", IMAGES, x={"order": CHANNELS_LAST}, upstream={"steps": (1, 1, 0, 0)}),
    activation("gelu", "0-d", ()),
    threshold_backward("broadcast", Input((37, 1)), Input((131,)), 0),
    silu_("every second column", Input((37, 65), steps=(1, 2), offset=1), edge=True),
]

LARGE = [
    activation("tanh gelu", "large", (4096, 3072), bfloat16, gpu=True),
    activation("gelu", "large mixed layouts", (16, 384, 28, 28), bfloat16, x={"order": CHANNELS_LAST}, gpu=True),
    activation("silu", "large", (2048, 5632), gpu=True),
]

CASES = VALUES + LAYOUTS + LARGE

OPINFO = [
    OpInfo("nn.functional.gelu", "gelu", (float32,)),
    OpInfo("nn.functional.silu", "silu", (float32,), values_only=True),
]

GRADIENTS = [
    *(Case(name, hits, call, (leaf(15),)) for name, (hits, call) in ACTIVATIONS.items()),
    Case("silu_", ("silu_", "silu_backward"), lambda x: F.silu(x.clone(), inplace=True), (leaf(15),)),
]


def random_activation(rng):
    shape = random_shape(rng)
    layouts = {name: random_layout(rng, len(shape)) for name in ("x", "upstream")}
    return activation(rng.choice(list(ACTIVATIONS)), "", shape, rng.choice(FLOATS), **layouts)


RANDOM = {random_activation: 2}

BENCHMARKS = [
    pointwise_benchmark("other", "gelu", HIDDEN),
    pointwise_benchmark("other", "gelu_backward", HIDDEN, HIDDEN),
    pointwise_benchmark("other", "silu", HIDDEN),
    pointwise_benchmark("other", "silu_backward", HIDDEN, HIDDEN),
    pointwise_benchmark(
        "other", "threshold_backward", FEATURE_MAPS, bf16(*FEATURE_MAPS.shape, layout="channels_last"), constants=(0,)
    ),
]


def sweeps():
    from tests.benchmark.tuning import candidates

    return [candidates.linear_sweep(case) for case in BENCHMARKS if case.name.startswith(("gelu", "silu"))]


aten = torch.ops.aten
EMPTY = Input((3, 0))


def direct(overload, name, *args, **kwargs):
    return Case(f"{overload} {name}", (overload,), lambda *args: getattr(aten, overload)(*args, **kwargs), args)


@each(
    [
        direct("gelu", "of integers", vector(int32)),
        direct("gelu", "of complex numbers", vector(complex64)),
        direct("gelu", "with an unknown approximation", vector(), approximate="sigmoid"),
        direct("gelu_backward", "with an unknown approximation", vector(), vector(), approximate="sigmoid"),
        direct("gelu_backward", "of shapes that do not broadcast", Input((3, 4)), Input((5,))),
        direct("silu", "of integers", vector(int32)),
        direct("silu_backward", "of integers", vector(int32), vector(int32)),
        silu_("of an expanded tensor", Input((3, 4), steps=(0, 1))),
        threshold_backward("of bool", vector(torch.bool), vector(torch.bool), 0),
        threshold_backward("past int8", vector(int8), vector(int8), 300),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        *(direct(overload, "empty", EMPTY) for overload in ("gelu", "silu", "silu_")),
        *(direct(overload, "empty", EMPTY, EMPTY) for overload in ("gelu_backward", "silu_backward")),
        threshold_backward("empty", EMPTY, EMPTY, 0),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


def test_calls_that_differ_in_an_option_do_not_share_a_plan(device):
    for approximate in ("none", "tanh", "none"):
        check(Case("gelu", ("gelu",), lambda x, form: F.gelu(x, approximate=form), (vector(), approximate)), device)
    for threshold in (0, 1, 0.5, -0.5):
        check(threshold_backward("", vector(), vector(), threshold), device)
