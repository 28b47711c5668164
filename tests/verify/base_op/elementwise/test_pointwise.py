"""What the case tables cannot say about the activations, neg, rsqrt, pow and where: errors and declines."""

import pytest
import torch
import torch.nn.functional as F
from torch import complex64, float16, int8, int32, uint8

from tests.verify.cases.activations import silu_, threshold_backward
from tests.verify.cases.add import vector
from tests.verify.cases.pointwise import POSITIVE, mask, neg, power, where
from tests.verify.compare import Case, check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import Input

pytestmark = pytest.mark.usefixtures("each_launcher")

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
        neg("bool", vector(torch.bool)),
        power("integers", vector(int32), -1),
        power("bool", vector(torch.bool), -2),
        where("a float condition", vector(), vector(), vector()),
        where("an integer condition", vector(int32), vector(), vector()),
        where("shapes that do not broadcast", mask(3), Input((4,)), Input((4,))),
        where("a CPU vector", mask(1031), vector(), vector(on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([power("int8", vector(int8), 300), power("fp16", vector(float16, **POSITIVE), 1e5)])
def test_the_exponent_has_natives_range(case, device):
    check_served_or_rejected(case, device)


@each(
    [
        *(direct(overload, "empty", EMPTY) for overload in ("gelu", "silu", "silu_", "neg", "rsqrt")),
        *(direct(overload, "empty", EMPTY, EMPTY) for overload in ("gelu_backward", "silu_backward")),
        threshold_backward("empty", EMPTY, EMPTY, 0),
        power("empty", EMPTY, 2),
        where("empty", mask(3, 1), EMPTY, Input(())),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


# PyTorch compiles its other complex kernels for a GPU at their first use, which is slow.
@each([where("complex", mask(1031), vector(complex64), vector()), power("complex", vector(complex64), 2)])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


@pytest.mark.filterwarnings("ignore:.*uint8 condition")
def test_a_uint8_condition_gets_natives_result(block, device):
    args = [arg.build(device) for arg in (vector(uint8, classes=3), vector(), vector())]
    with block() as report:
        ours = torch.where(*args)
    assert [overload for overload, _ in report.fallbacks] == ["where.self"], "only PyTorch's kernel gives the warning"
    assert torch.equal(ours, torch.where(args[0] != 0, *args[1:]))


def test_calls_that_differ_in_an_option_do_not_share_a_plan(device):
    for exponent in (2, 2.0, 1, True, 3, 1.7, 2.7, 2):
        check(power("int8", vector(int8, classes=9), exponent), device)
    for approximate in ("none", "tanh", "none"):
        check(Case("gelu", ("gelu",), lambda x, form: F.gelu(x, approximate=form), (vector(), approximate)), device)
    for threshold in (0, 1, 0.5, -0.5):
        check(threshold_backward("", vector(), vector(), threshold), device)


def test_a_cached_plan_checks_each_calls_exponent(device):
    check(power("int8", vector(int8), 5), device)
    check_rejected(power("int8", vector(int8), -5), device)
