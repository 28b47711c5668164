"""pow with a scalar exponent, and rsqrt. Add's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64

from tests.benchmark.case import HIDDEN, pointwise_benchmark
from tests.verify.base_op.elementwise.test_arithmetic import SPECIAL_VALUES, neg
from tests.verify.compare import Case, check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import (
    CHANNELS_LAST,
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    TRANSPOSED,
    Input,
    leaf,
    listed,
    short_name,
    vector,
)
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_input, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

SPECIAL_EXPONENTS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)
POSITIVE = {"mean": 3.0, "std": 0.5}


def rsqrt(name, x, **marks):
    return Case(f"rsqrt {name}", ("rsqrt",), torch.rsqrt, (x,), **marks)


def power(name, x, exponent, **marks):
    return Case(f"pow {name} ** {exponent}", ("pow.Tensor_Scalar",), torch.pow, (x, exponent), **marks)


RSQRT = [
    *(rsqrt(short_name(dtype), vector(dtype, **POSITIVE)) for dtype in FLOATS),
    *(rsqrt(f"special values {short_name(dtype)}", listed(SPECIAL_VALUES, dtype)) for dtype in (float32, float64)),
    *(
        rsqrt(f"denormal {short_name(dtype)}", listed([torch.finfo(dtype).tiny / n for n in (2, 3, 7, 16, 50)], dtype))
        for dtype in FLOATS
    ),
    *(rsqrt(short_name(dtype), vector(dtype)) for dtype in (int32, torch.bool)),
    rsqrt("strided transpose", Input((37, 65), order=TRANSPOSED, steps=(2, 1), **POSITIVE)),
]

POW = [
    *(power("fp32", vector(**POSITIVE), exponent) for exponent in (*SPECIAL_EXPONENTS, 4, 1.7, -0.3, 25.5, 2.0, True)),
    *(
        power("special values", listed(SPECIAL_VALUES), exponent)
        for exponent in (*SPECIAL_EXPONENTS, 4, 5, -3, -4, 1.7, -0.3, INF, -INF, NAN)
    ),
    *(power("bf16", vector(bfloat16), exponent) for exponent in (2, 3.0, 5)),
    *(power("fp16", vector(float16, **POSITIVE), exponent) for exponent in (-2, 1.5)),
    *(power("fp64", vector(float64, **POSITIVE), exponent) for exponent in (0.5, 0.1)),
    power("fp64 of either sign", vector(float64), 7),
    power("near one", vector(mean=1.0, std=1e-4), 1000),
    power("huge", vector(mean=1e30, std=1e29), 1.25),
    *(power("denormal", listed([1e-39, 3e-40, 7e-41]), exponent) for exponent in (0.5, -0.5, 0.25)),
    *(power("int64", vector(int64), exponent) for exponent in (0, 2, 3, 13)),
    power("int8", vector(int8), 5),
    *(power("int8", vector(int8), exponent) for exponent in (2.0, -1.0)),
    power("bool", vector(torch.bool), 2),
    power("channels_last", Input((2, 10, 7, 9), order=CHANNELS_LAST), 2),
    power("expanded integers", Input((5, 6, 7), int8, order=(2, 1, 0), steps=(1, 0, 1)), 2.0),
    power("large", Input((4096, 4096)), 2, gpu=True),
]

CASES = RSQRT + POW

OPINFO = [OpInfo("rsqrt", "rsqrt", (float32,), values_only=True)]

GRADIENTS = [
    Case("powers", ("pow.Tensor_Scalar", "rsqrt", "neg"), lambda x: -(x**1.7).rsqrt(), (leaf(5, mean=3.0, std=0.3),)),
]


def random_unary(rng):
    x = random_input(rng, random_shape(rng), rng.choice(FLOATS + INTEGERS[3:-1]))
    return rng.choice([neg("", x), power("", x, rng.choice((0, 1, 2, 2.0, 5)))])


RANDOM = {random_unary: 2}

BENCHMARKS = [pointwise_benchmark("other", "pow.Tensor_Scalar", HIDDEN, constants=(3,))]


@each(
    [
        power("integers", vector(int32), -1),
        power("bool", vector(torch.bool), -2),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([power("int8", vector(int8), 300), power("fp16", vector(float16, **POSITIVE), 1e5)])
def test_the_exponent_has_natives_range(case, device):
    check_served_or_rejected(case, device)


@each([rsqrt("empty", Input((3, 0))), power("empty", Input((3, 0)), 2)])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


# PyTorch compiles its other complex kernels for a GPU at their first use, which is slow.
@each([power("complex", vector(complex64), 2)])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


def test_calls_that_differ_in_an_option_do_not_share_a_plan(device):
    for exponent in (2, 2.0, 1, True, 3, 1.7, 2.7, 2):
        check(power("int8", vector(int8, classes=9), exponent), device)


def test_a_cached_plan_checks_each_calls_exponent(device):
    check(power("int8", vector(int8), 5), device)
    check_rejected(power("int8", vector(int8), -5), device)
