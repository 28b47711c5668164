"""Bit operations and `remainder`, whose tensor overloads PyTorch also calls with a number."""

import operator

import pytest
import torch
from torch import bfloat16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import HIDDEN, pointwise_benchmark
from tests.verify.base_op.elementwise.test_table import BOOL, EXACT, direct, mask, table
from tests.verify.compare import Case, assert_identical, check_declined, check_rejected, each
from tests.verify.inputs import Input, listed, short_name, vector

pytestmark = pytest.mark.usefixtures("each_launcher")


def counts(dtype):
    """From below zero to past the width."""
    return listed([*range(-3 * dtype.is_signed, 70)] * 3, dtype)


def shifts(overload, dtype):
    count = counts(dtype)
    return direct(overload, short_name(dtype), Input(count.shape, dtype), count)


def spelled(overload, function, name, *args):
    return Case(f"{function.__name__} {name}", (overload,), function, args, exact=True)


SHIFTS = "__lshift__", "__rshift__", "__ilshift__", "__irshift__"
WITH_NUMBERS = [
    spelled("bitwise_and.Tensor", operator.and_, "of a number", vector(int8), 0x0F),
    spelled("bitwise_or_.Tensor", operator.ior, "of a number", mask(), False),
    spelled("bitwise_xor.Tensor", operator.xor, "of bool and an integer", mask(), 3),
    spelled("bitwise_left_shift.Tensor", torch.bitwise_left_shift, "of a number", 1, counts(int64)),
    spelled("remainder.Tensor", operator.mod, "of a number", vector(int64), -7),
    spelled("remainder.Tensor", operator.mod, "of a number that bf16 rounds", vector(bfloat16, std=30.0), 0.3),
    spelled("remainder.Tensor", operator.mod, "of a number in fp64", vector(float64), 0.1),
]

CASES = [
    *table("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", 2, (BOOL, int64), **EXACT),
    *(shifts(f"bitwise_{side}_shift.Tensor", dtype) for side in ("left", "right") for dtype in (int64, int8, uint8)),
    *(shifts(f"{op}.Tensor", int64) for op in ("bitwise_left_shift_", "bitwise_right_shift_", *SHIFTS)),
    *(direct(f"{op}.Scalar", "int32", vector(int32), 3) for op in SHIFTS),
    *table("remainder.Tensor", 2, (bfloat16,), gpu=True, **EXACT),  # the CPU's overflows on a tiny divisor
    direct("remainder.Tensor", "of a large quotient", vector(std=1e9), vector(), **EXACT),
    direct("remainder_.Tensor", "fp32", vector(float32), vector(float32), **EXACT),
    direct(
        "remainder.Tensor", "of either sign", listed([7, -7, 7, -7, 6, 0], int32), listed([3, 3, -3, -3, -3, 5], int32)
    ),
    direct("remainder.Tensor", "uint8", listed([255, 3], uint8), listed([200, 200], uint8)),
    *WITH_NUMBERS,
]

BENCHMARKS = [pointwise_benchmark("other", "remainder.Tensor", HIDDEN, HIDDEN)]


@each(WITH_NUMBERS)
def test_a_number_reaches_pytorchs_kernel_too(case, block, device):
    with block(exclude=case.hits) as report:
        args = case.build(device)
        expected = case.call(*args).clone()
    assert not set(case.hits) & set(report.hits)
    with block() as report:
        assert_identical(case.call(*args), expected)
    assert set(case.hits) <= set(report.hits)


@each([spelled("bitwise_and.Tensor", operator.and_, "empty", Input((3, 0), int8), 1)])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each(
    [
        spelled("bitwise_and.Tensor", operator.and_, "of floats", vector(), 1),
        spelled("bitwise_or_.Tensor", operator.ior, "of bool and an integer", mask(), 2),
        spelled("remainder_.Tensor", operator.imod, "of integers and a float", vector(int32), 0.5),
        direct("remainder.Tensor", "of bool", mask(), mask()),
        direct("__lshift__.Tensor", "of bool", mask(), mask()),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)
