"""div in each rounding mode, and floor_divide. Add's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import QUERIES, Benchmark, maker
from tests.verify.base_op.elementwise.test_add import special_pairs
from tests.verify.base_op.elementwise.test_arithmetic import COLUMNS, MATRIX, TRANSPOSE, binary, shifted
from tests.verify.compare import Case, check, check_declined, check_rejected, default_dtype, each
from tests.verify.inputs import FLOATS, INF, INTEGERS, NAN, Input, leaf, short_name, vector, whole_storage
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_operand, random_shape
from tests.verify.reference import moved, skip_if_float64, widened

pytestmark = pytest.mark.usefixtures("each_launcher")

ROUNDED = ("trunc", "floor")


def division(name, overload, call, a, b, **marks):
    """A case whose divisor has no integer zero, which is an error on the CPU and undefined on a GPU."""

    def build(device):
        dividend, divisor = (arg.build(device) if isinstance(arg, Input) else arg for arg in (a, b))
        if isinstance(divisor, torch.Tensor) and not divisor.is_floating_point():
            storage = whole_storage(divisor)
            storage.masked_fill_(storage == 0, 1)
        return dividend, divisor

    return Case(name, (overload,), call, build, **marks)


def divide(mode, name, a, b, in_place=False, **marks):
    op, function = ("div_", torch.Tensor.div_) if in_place else ("div", torch.div)
    if mode is None:
        return division(f"{op} {name}", f"{op}.Tensor", function, a, b, **marks)
    return division(
        f"{op} {mode} {name}", f"{op}.Tensor_mode", lambda a, b: function(a, b, rounding_mode=mode), a, b, **marks
    )


def signed_pairs(mode, dtype):
    """Every pair of signs, zeros, exact multiples and near misses: 1 // 0.1 is 9."""
    values = [-7, -6, -1, 1, 2, 3, 100]
    if dtype.is_floating_point:
        values += [0.0, -0.0, 0.1, -0.1, INF, -INF, NAN]

    def build(device):
        skip_if_float64(dtype)
        row = torch.tensor(values, dtype=dtype, device=device)
        return row.repeat_interleave(len(row)), row.repeat(len(row))

    def call(a, b):
        return torch.div(a, b, rounding_mode=mode)

    return Case(f"div {mode} signs {short_name(dtype)}", ("div.Tensor_mode",), call, build, exact=True)


CASES = [
    *(divide(None, short_name(dtype), vector(dtype), vector(dtype), exact=True) for dtype in (*FLOATS, int64)),
    *(special_pairs(dtype, "div") for dtype in (float32, float64)),
    divide(None, "bool", vector(torch.bool), vector(torch.bool)),
    divide(None, "bf16 / 0.3", vector(bfloat16), 0.3),
    divide(None, "fp16 / a number past fp16", vector(float16, std=1e3), 1e5),
    divide(None, "int8 / 300", vector(int8), 300),
    divide(None, "fp32 / 0", vector(put=((0, 0.0),)), 0),
    divide(None, "0-d CPU fp32 / bf16", Input((), on_cpu=True), vector(bfloat16)),
    divide(None, "transposed", MATRIX, TRANSPOSE, edge=True),
    divide(None, "every second column", COLUMNS, 3, in_place=True),
    *(
        divide(mode, short_name(dtype), vector(dtype, std=10.0), vector(dtype))
        for mode in ROUNDED
        for dtype in (float32, bfloat16, float64, int8, uint8)
    ),
    *(signed_pairs(mode, dtype) for mode in (None, *ROUNDED) for dtype in (float32, int32)),
    *(divide(mode, "int64 by int8", vector(int64), vector(int8), edge=True) for mode in ROUNDED),
    divide("floor", "quotients past 2**24", vector(std=1e12), vector(mean=5.0)),
    divide("floor", "float by int", vector(std=1000.0), vector(int8)),
    divide("floor", "int by 2.5", vector(int8), 2.5),
    divide("trunc", "by -3", vector(int32), -3, in_place=True),
    division("floor_divide", "floor_divide", torch.floor_divide, vector(float16, std=10.0), vector(float16, mean=5.0)),
    division("floor_divide by 2", "floor_divide", lambda a, b: a // b, vector(int64), 2),
    division("floor_divide_", "floor_divide_.Tensor", torch.Tensor.floor_divide_, vector(int32), vector(int8)),
]

OPINFO = [
    OpInfo("div no_rounding_mode", "div.Tensor", (float32,), values_only=True),
    OpInfo("div trunc_rounding", "div.Tensor_mode", (int32,), values_only=True),
    OpInfo("div floor_rounding", "div.Tensor_mode", (float32,), values_only=True),
    OpInfo("floor_divide", "floor_divide", (int32,), values_only=True),
]

DIVISOR = leaf(5, mean=3.0, std=0.3)

GRADIENTS = [Case("div", ("div.Tensor", "div_.Tensor"), lambda a, b: (a / b).div_(b), (leaf(3, 5), DIVISOR))]


def random_division(rng):
    shape = random_shape(rng)
    dtypes = rng.choices(rng.choice([(torch.float32, torch.float64), INTEGERS[:-1]]), k=2)
    return divide(rng.choice((None, "trunc", "floor")), "", *(random_operand(rng, shape, dtype) for dtype in dtypes))


RANDOM = {random_division: 3}

BENCHMARKS = [
    Benchmark(
        f"div {QUERIES} / {QUERIES}", "other", maker(QUERIES, QUERIES), torch.div, ("div.Tensor",), 3 * QUERIES.nbytes
    )
]


@each(
    [
        binary("div", "shapes that do not broadcast", Input((3, 4)), Input((5,))),
        binary("div_", "into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))),
        binary("div_", "float into int", vector(int32), 0.5),
        shifted("div_"),
        binary("div_", "int by int", vector(int32), 2),
        divide("round", "an unknown mode", vector(), vector()),
        *(divide(mode, "bools", vector(torch.bool), vector(torch.bool)) for mode in ROUNDED),
        *(divide(mode, "complex", vector(complex64), vector(complex64)) for mode in ROUNDED),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([binary(op, "empty", Input((3, 0, 5)), Input((5,))) for op in ("div", "div_")])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([binary(op, "complex", vector(complex64), 2) for op in ("div", "div_")])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


@pytest.mark.parametrize("divisor", [vector(), 3, 0.1], ids=["tensor", "int", "float"])
def test_true_division_is_correctly_rounded(divisor, block, device):
    a, b = binary("div", "", vector(), divisor).build(device)
    with block(strict=True) as report:
        quotient = a / b
    assert report.hits == {"div.Tensor": 1}
    # float64 has over twice the digits of float32, so rounding twice changes nothing.
    exact = widened(a) / widened(torch.as_tensor(b, dtype=torch.float32, device=device))
    assert torch.equal(moved(quotient), exact.float())


@pytest.mark.parametrize("mode", ROUNDED)
@pytest.mark.parametrize("divisor", [vector(int32, put=((1030, 0),)), 0], ids=["tensor", "number"])
def test_integer_division_by_zero_raises_on_the_cpu(divisor, mode, block, device):
    if device.type != "cpu":
        pytest.skip("undefined on a GPU")
    a, b = binary("div", "", vector(int32), divisor).build(device)
    with block(strict=True), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.div(a, b, rounding_mode=mode)


def test_a_cached_plan_is_keyed_on_the_rounding_mode(device):
    for mode in (*ROUNDED, *ROUNDED):
        check(divide(mode, "", vector(int8), vector(int8)), device)


def test_true_division_of_integers_follows_the_default_dtype(device):
    for default in (torch.float32, float64, torch.float32):
        with default_dtype(default):
            check(divide(None, "", vector(int8), 300), device)
