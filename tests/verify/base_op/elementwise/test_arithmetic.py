"""What the case table cannot say about sub, mul and the divisions: errors, declines and exact values."""

import pytest
import torch
from torch import complex64, float64, int8, int32

from tests.verify.cases.add import vector
from tests.verify.cases.arithmetic import ROUNDED, binary, divide
from tests.verify.compare import Case, check, check_declined, check_rejected, default_dtype, each
from tests.verify.inputs import Input
from tests.verify.reference import moved, widened

pytestmark = pytest.mark.usefixtures("each_launcher")

IN_PLACE = ("sub_", "mul_", "div_")


def shifted(op):
    return Case(f"{op} shifted by one", (f"{op}.Tensor",), lambda x: getattr(x[1:], op)(x[:-1]), (vector(),))


@each(
    [
        *(binary(op, "shapes that do not broadcast", Input((3, 4)), Input((5,))) for op in ("sub", "mul", "div")),
        *(binary(op, "into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))) for op in IN_PLACE),
        *(binary(op, "float into int", vector(int32), 0.5) for op in IN_PLACE),
        *(shifted(op) for op in IN_PLACE),
        binary("sub", "bools", vector(torch.bool), vector(torch.bool)),
        binary("sub", "a bool from floats", vector(), vector(torch.bool)),
        binary("sub", "True from floats", vector(), True),
        binary("sub", "float alpha on integers", vector(int32), vector(int32), alpha=0.5),
        binary("sub", "alpha past int8", vector(int8), vector(int8), alpha=300),
        binary("sub", "alpha whose negative is past int8", vector(int8), vector(int8), alpha=-128),
        binary("mul", "a CPU vector", vector(), vector(on_cpu=True), gpu=True),
        binary("div_", "int by int", vector(int32), 2),
        divide("round", "an unknown mode", vector(), vector()),
        *(divide(mode, "bools", vector(torch.bool), vector(torch.bool)) for mode in ROUNDED),
        *(divide(mode, "complex", vector(complex64), vector(complex64)) for mode in ROUNDED),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([binary(op, "empty", Input((3, 0, 5)), Input((5,))) for op in ("sub", "mul", "div", *IN_PLACE)])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([binary(op, "complex", vector(complex64), 2) for op in ("sub", "mul", "div", *IN_PLACE)])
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
