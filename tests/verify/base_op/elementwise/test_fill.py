"""fill_ and zero_, and the factories that call them."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import QUERIES, Benchmark, maker
from tests.verify.compare import Case, check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.huge_inputs import BYTES
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, short_name, vector
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_input, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")


def fill(name, x, value, **marks):
    overload = "fill_.Tensor" if isinstance(value, Input) else "fill_.Scalar"
    return Case(f"fill_ {name}", (overload,), torch.Tensor.fill_, (x, value), exact=True, **marks)


def zero(name, x, call=torch.Tensor.zero_, **marks):
    return Case(f"zero_ {name}", ("zero_",), call, (x,), exact=True, **marks)


VALUES = [
    fill(f"{short_name(dtype)} with {value}", vector(dtype), value)
    for dtype, values in [
        (float32, (0.1, -0.0, NAN, -INF, 3, True)),
        (bfloat16, (0.3,)),
        (float16, (0.3, 65504.0, INF)),
        (float64, (0.1, 2e300)),
        (int64, (2**62 + 1, -(2**63))),
        (int8, (-128, -2.7)),
        (uint8, (255, -1)),
        (torch.bool, (True, False, 0.5)),
    ]
    for value in values
]

TENSORS = [
    fill("with a tensor", vector(), Input((), offset=1)),
    fill("bf16 with an fp32 tensor", vector(bfloat16), Input(())),
    fill("int32 with an int8 tensor", vector(int32), Input((), int8)),
    fill("with a CPU tensor", vector(), Input((), float64, on_cpu=True)),
]

LAYOUTS = [
    fill("0-d", Input(()), 1.5),
    fill("padded rows", Input((37, 64), bfloat16, pad=3, offset=5), 1.5, edge=True),
    fill("expanded", Input((37, 65), steps=(0, 2)), 1.5),
    *(zero(short_name(dtype), vector(dtype, put=((5, 1),))) for dtype in (bfloat16, int64, torch.bool)),
    zero("over nan and inf", vector(put=((0, NAN), (1, -INF)))),
    zero("every second column", Input((37, 65), steps=(1, 2), offset=1), edge=True),
    zero("transposed", Input((67, 131), order=TRANSPOSED, pad=1)),
    zero("all expanded", Input((37, 65), steps=(0, 0), offset=1)),
    zero("for zeros", vector(), lambda x: torch.zeros(37, 131, device=x.device)),
    zero("for new_zeros", vector(bfloat16), lambda x: x.new_zeros(5, 3)),
    zero("for zeros_like", Input((2, 10, 7, 9), order=CHANNELS_LAST), torch.zeros_like),
    Case("fill_ for full_like", ("fill_.Scalar",), torch.full_like, (vector(), 0.1), exact=True),
    zero("large", Input((4096, 4097), bfloat16), gpu=True),
]

CASES = VALUES + TENSORS + LAYOUTS

OPINFO = [
    OpInfo("fill", "fill_.Scalar", (float32,), exact=True, values_only=True),
    OpInfo("zero_", "zero_", (float32,), exact=True),
    OpInfo("zeros_like", "zero_", (float32,), exact=True),
]

GRADIENTS = [Case("fill_", ("fill_.Tensor",), lambda a, b: a.clone()[1, 2].fill_(b), (leaf(3, 5), leaf()))]

HUGE = [
    Case("fill_ flat", ("fill_.Scalar",), lambda x: x.clone().fill_(5), BYTES),
    Case("zero_ strided", ("zero_",), lambda x: x.clone()[:, ::2].zero_(), BYTES),
]


def random_fill(rng):
    return fill("", random_input(rng, random_shape(rng), rng.choice(FLOATS + INTEGERS)), rng.choice((0, 3, 2.7, True)))


RANDOM = {random_fill: 3}


def zero_in_place(x):
    return x.zero_()


BENCHMARKS = [Benchmark(f"zero_ {QUERIES}", "other", maker(QUERIES), zero_in_place, ("zero_",), QUERIES.nbytes)]


@each(
    [
        fill("past int8", vector(int8), 300),
        fill("past fp32", vector(), 1e300),
        fill("nan into integers", vector(int32), NAN),
        fill("inf into integers", vector(int32), INF),
        fill("complex into floats", vector(), 1j),
        fill("a vector", vector(), Input((1,))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([fill("past fp16", vector(float16), 1e5), fill("past uint8", vector(uint8), -256)])
def test_the_value_has_natives_range(case, device):
    check_served_or_rejected(case, device)


@each([fill("empty", Input((3, 0)), 1), zero("empty", Input((3, 0)))])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([fill("complex", vector(complex64), 1j), zero("complex", vector(complex64))])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


def test_a_cached_plan_takes_and_checks_each_calls_value(device):
    for value in (1, 0, 127, -128):
        check(fill("in range", vector(int8), value), device)
    check_rejected(fill("out of range", vector(int8), 128), device)


def test_filling_a_tensor_with_one_of_its_elements(block, device):
    x = Input((20_011,)).build(device)
    value = x[7].item()
    with block() as report:
        x.fill_(x[7])
    assert report.hits or report.fallbacks
    assert x.unique().tolist() == [value]
