"""The activations. Add's cases cover the layouts of the engine that they share."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, uint8

from tests.benchmark.case import FEATURE_MAPS, HIDDEN, bf16, pointwise_benchmark
from tests.verify.compare import (
    Case,
    assert_identical,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    each,
    gradients,
)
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
    "sigmoid": (("sigmoid", "sigmoid_backward"), torch.sigmoid),
    "relu": (("relu", *THRESHOLD), F.relu),
    "relu6": (("hardtanh", "hardtanh_backward"), F.relu6),
    "leaky_relu": (("leaky_relu", "leaky_relu_backward"), F.leaky_relu),
    "hardsigmoid": (("hardsigmoid", "hardsigmoid_backward"), F.hardsigmoid),
    "hardswish": (("hardswish", "hardswish_backward"), F.hardswish),
}
SMOOTH, EXACT = ("gelu", "tanh gelu", "silu", "sigmoid"), ("relu", "relu6", "leaky_relu")
PIECEWISE = (*EXACT, "hardsigmoid", "hardswish")
IN_PLACE = {op: functools.partial(ACTIVATIONS[op][1], inplace=True) for op in ("silu", *PIECEWISE)}
IN_PLACE["sigmoid"] = torch.sigmoid_
aten = torch.ops.aten


def activation(op, name, shape=(1031,), dtype=float32, *, x=DENSE, upstream=DENSE, **marks):
    """Both passes. The two tensors are given as options for `Input`."""
    hits, function = ACTIVATIONS[op]

    def call(x, upstream):
        y = function(x)
        return y, gradients(y, (x,), upstream)

    args = optional_leaf(shape, dtype, {"std": 2.0, **x}), Input(shape, dtype, **upstream)
    return Case(f"{op} {name}", hits, call, args, exact=op in EXACT, **marks)


def at(op, name, values, dtype=float32, **marks):
    x = {"put": tuple(enumerate(values))}
    return activation(op, f"{name} {short_name(dtype)}", (len(values),), dtype, x=x, **marks)


def in_place(op, name, x, **marks):
    return Case(f"{op}_ {name}", (f"{ACTIVATIONS[op][0][0]}_",), IN_PLACE[op], (x,), exact=op in EXACT, **marks)


def direct(overload, name, *args, exact=False, **kwargs):
    def call(*args):
        return getattr(aten, overload)(*args, **kwargs)

    return Case(f"{overload} {name}", (overload,), call, args, exact=exact)


def threshold_backward(name, upstream, x, threshold):
    args = upstream, x, threshold
    return Case(f"threshold_backward {name}", THRESHOLD, torch.ops.aten.threshold_backward, args, exact=True)


# NaN comes last, in the CPU's scalar loop: before torch 2.16, its vector loop gives hardtanh and hardswish other
# gradients there.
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
    *(in_place(op, short_name(dtype), vector(dtype, std=3.0)) for op in IN_PLACE for dtype in (float32, bfloat16)),
    *(direct("relu", short_name(dtype), vector(dtype), exact=True) for dtype in (torch.int64, int8, uint8)),
    *(direct("hardtanh", short_name(dtype), vector(dtype), 3, 100.5, exact=True) for dtype in (int32, uint8)),
    *(direct("sigmoid", short_name(dtype), vector(dtype, classes=9)) for dtype in (int32, torch.bool)),
    direct("hardtanh", "past 2**53", listed([2**60, 2**60 + 1, 2**60 + 3], torch.int64), 2**60 + 1, 2**60 + 2),
    direct("hardtanh", "with limits that bf16 rounds", vector(bfloat16), -0.3, 0.7, exact=True),
    direct("hardtanh", "with crossed limits", vector(), 1, -1, exact=True),
    direct("hardtanh", "with no upper limit", vector(float16), 0, INF, exact=True),
    direct("hardtanh", "with a limit of nan", vector(), NAN, 1),
    direct("hardtanh_backward", "of mixed dtypes", vector(), vector(bfloat16), -0.5, 0.5, exact=True),
    direct("leaky_relu", "with a negative slope", vector(bfloat16), -0.3, exact=True),
    direct("leaky_relu_backward", "from the result", vector(), vector(), 0.2, True, exact=True),
]

IMAGES = (2, 10, 7, 9)
LAYOUTS = [
    *(activation(op, "channels_last input", IMAGES, x={"order": CHANNELS_LAST}) for op in ACTIVATIONS),
    *(activation(op, "transposed gradient", (67, 131), upstream={"order": TRANSPOSED}) for op in ("gelu", "relu")),
    activation("tanh gelu", "gradient of a sum", (37, 65), upstream={"steps": (0, 0)}),
    activation("silu", "half of each row", (37, 64), bfloat16, x={"pad": 64, "offset": 64}, edge=True),
    activation("relu", "gradient of a pooling", IMAGES, x={"order": CHANNELS_LAST}, upstream={"steps": (1, 1, 0, 0)}),
    activation("gelu", "0-d", ()),
    threshold_backward("broadcast", Input((37, 1)), Input((131,)), 0),
    in_place("silu", "every second column", Input((37, 65), steps=(1, 2), offset=1), edge=True),
    in_place("relu6", "every second column", Input((37, 65), steps=(1, 2), offset=1)),
    activation("relu6", "channels_last with one pixel", (2, 10, 1, 1), x={"order": CHANNELS_LAST}),
]

LARGE = [
    activation("tanh gelu", "large", (4096, 3072), bfloat16, gpu=True),
    activation("gelu", "large mixed layouts", (16, 384, 28, 28), bfloat16, x={"order": CHANNELS_LAST}, gpu=True),
    activation("silu", "large", (2048, 5632), gpu=True),
    activation("hardswish", "large", (32, 96, 56, 56), bfloat16, x={"order": CHANNELS_LAST}, gpu=True),
]

CASES = VALUES + LAYOUTS + LARGE

OPINFO = [
    OpInfo("nn.functional.gelu", "gelu", (float32,)),
    OpInfo("nn.functional.silu", "silu", (float32,), values_only=True),
    OpInfo("sigmoid", "sigmoid", (float32,), values_only=True),
    OpInfo("nn.functional.relu", "relu", (float32,), values_only=True),
    OpInfo("nn.functional.leaky_relu", "leaky_relu", (float32,)),
    OpInfo("nn.functional.hardsigmoid", "hardsigmoid", (float32,), values_only=True),
    OpInfo("nn.functional.hardswish", "hardswish", (float32,)),
]

GRADIENTS = [
    # PyTorch has no second derivative of hardsigmoid.
    *(Case(op, hits, call, (leaf(15),)) for op, (hits, call) in ACTIVATIONS.items() if op != "hardsigmoid"),
    Case("leaky_relu_", ("leaky_relu_", "leaky_relu_backward"), lambda x: F.leaky_relu_(x.clone()), (leaf(15),)),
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
    *(pointwise_benchmark("other", op, HIDDEN) for op in ("sigmoid", "relu", "hardswish")),
    pointwise_benchmark("other", "hardswish_backward", HIDDEN, HIDDEN),
    pointwise_benchmark("other", "threshold_backward", FEATURE_MAPS, FEATURE_MAPS, constants=(0,)),
    pointwise_benchmark(
        "other", "threshold_backward", FEATURE_MAPS, bf16(*FEATURE_MAPS.shape, layout="channels_last"), constants=(0,)
    ),
]


def sweeps():
    from tests.benchmark.tuning import candidates

    return [candidates.linear_sweep(case) for case in BENCHMARKS if case.name.startswith(("gelu", "silu"))]


EMPTY = Input((3, 0))


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=short_name)
@pytest.mark.parametrize("op", PIECEWISE)
def test_zeros_kinks_and_infinities_give_pytorchs_bits(op, dtype, block, device):
    case = at(op, "", [0.0, -0.0, -3.0, 3.0, 6.0, INF, -INF, NAN], dtype)
    args = case.build(device)
    with block() as report:
        ours = case.call(*args)
    assert set(report.hits) == set(case.hits)
    assert_identical(ours, case.call(*args))


@each(
    [
        direct("hardtanh", "of uint8 with a negative limit", vector(uint8), -1, 1),
        direct("hardtanh", "with an upper limit past int8", vector(int8), 0, 300),
    ]
)
def test_one_limit_past_the_dtype_is_left_to_pytorch(case, device):
    if torch.__version__ >= "2.15.0.dev0":
        check_declined(case, device, "scalar out of range")
    else:
        check_rejected(case, device)


def test_a_limit_past_fp16_is_refused_only_where_pytorch_rounds_it(device):
    check_served_or_rejected(direct("hardtanh", "", vector(float16), 0, 1e6), device)


@each(
    [
        direct("gelu", "of integers", vector(int32)),
        direct("gelu", "of complex numbers", vector(complex64)),
        direct("gelu", "with an unknown approximation", vector(), approximate="sigmoid"),
        direct("gelu_backward", "with an unknown approximation", vector(), vector(), approximate="sigmoid"),
        direct("gelu_backward", "of shapes that do not broadcast", Input((3, 4)), Input((5,))),
        direct("silu", "of integers", vector(int32)),
        direct("silu_backward", "of integers", vector(int32), vector(int32)),
        *(in_place(op, "of an expanded tensor", Input((3, 4), steps=(0, 1))) for op in ("silu", "relu", "relu6")),
        *(direct(op, "of bool", vector(torch.bool)) for op in ("relu", "hardtanh")),
        *(direct(op, "of integers", vector(int32)) for op in ("sigmoid_", "leaky_relu", "hardsigmoid", "hardswish")),
        direct("relu", "of complex numbers", vector(complex64)),
        direct("hardtanh", "of uint8 with negative limits", vector(uint8), -5, -1),
        direct("hardtanh", "past int8", vector(int8), 200, 300),
        direct("hardtanh_backward", "of integers", vector(int32), vector(int32), 0, 6),
        direct("leaky_relu", "with a slope past fp32", vector(), 1e40),
        direct("leaky_relu_backward", "from the result of a negative slope", vector(), vector(), -0.2, True),
        threshold_backward("of bool", vector(torch.bool), vector(torch.bool), 0),
        threshold_backward("past int8", vector(int8), vector(int8), 300),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        *(direct(overload, "empty", EMPTY) for overload in ("gelu", "silu", "silu_", "relu", "hardtanh_")),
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
        check(direct("hardtanh", "", vector(), threshold, 2), device)
        check(direct("leaky_relu", "", vector(), threshold), device)
