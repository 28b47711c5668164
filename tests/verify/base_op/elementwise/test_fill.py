"""What the case table cannot say about fill_ and zero_: errors, declines, and calls that share a cached plan."""

import pytest
from torch import complex64, float16, int8, int32, uint8

from tests.verify.cases.add import INF, NAN, vector
from tests.verify.cases.fill import fill, zero
from tests.verify.compare import check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import Input

pytestmark = pytest.mark.usefixtures("each_launcher")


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
