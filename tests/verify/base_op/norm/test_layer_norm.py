"""What the case table cannot say about layer norm: errors, declines, exact values and mixed precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float32, float64

from tests.verify.cases.layer_norm import BACKWARD, FORWARD, backward, forward_and_backward, norm
from tests.verify.compare import Case, check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import Input
from tests.verify.reference import widened
from xpu_extension import use_open_triton

pytestmark = pytest.mark.usefixtures("each_launcher")


def call(name, x, normalized_shape, weight=None, bias=None, **marks):
    return Case(name, (FORWARD,), torch.native_layer_norm, (x, normalized_shape, weight, bias, 1e-5), **marks)


@each(
    [
        call("no normalised dims", Input((4, 8)), ()),
        call("wrong width", Input((4, 8)), (7,)),
        call("too many normalised dims", Input((8,)), (1, 8)),
        call("0-d input", Input(()), (1,)),
        call("wrong weight size", Input((4, 8)), (8,), Input((7,))),
        call("wrong weight rank", Input((4, 8)), (8,), Input((1, 8))),
        call("flat bias", Input((4, 2, 4)), (2, 4), None, Input((8,))),
        call("integers", Input((4, 8), torch.int32), (8,)),
        call("complex", Input((4, 8), torch.complex64), (8,)),
        call("fp64 weight on fp32", Input((4, 8)), (8,), Input((8,), float64)),
        call("bf16 bias on fp32", Input((4, 8)), (8,), Input((8,)), Input((8,), bfloat16)),
        call("weight on the CPU", Input((4, 8)), (8,), Input((8,), on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_backward_rejects_a_wrong_normalised_shape(device):
    x, statistics = Input((4, 8)), Input((4, 1))
    args = (x, x, (7,), statistics, statistics, None, None, (True, False, False))
    check_rejected(Case("wrong width", (BACKWARD,), torch.ops.aten.native_layer_norm_backward, args), device)


def test_backward_with_nothing_wanted_returns_nothing(device):
    case = backward((False, False, False), (67, 100))
    args = case.build(device)
    with use_open_triton(device=device.type, strict=True):
        gradients = case.call(*args)
    assert gradients == (None, None, None)


def test_no_rows_fall_back_even_when_strict(device):
    case = Case("no rows", (FORWARD,), F.layer_norm, (Input((3, 0, 2520)), (2520,), Input((2520,))))
    check_declined(case, device, "empty tensor", strict=True)


def test_half_input_with_fp32_parameters(device):
    x, parameter = Input((37, 768), bfloat16, grad=True), Input((768,), grad=True)
    args = (x, (768,), parameter, parameter, 1e-5, Input((37, 768), bfloat16))
    check_served_or_rejected(Case("mixed", (FORWARD,), forward_and_backward, args), device)


def test_autocast_gives_natives_dtypes(device):
    def linear_then_norm(x, matrix, weight, bias, upstream):
        with torch.autocast(device.type, bfloat16):
            y = F.layer_norm(x @ matrix, (100,), weight, bias)
        return y, torch.autograd.grad(y, (x, weight, bias), upstream.to(y.dtype))

    parameter = Input((100,), grad=True)
    args = (Input((67, 16), grad=True), Input((16, 100)), parameter, parameter, Input((67, 100)))
    check(Case("autocast", (FORWARD, BACKWARD), linear_then_norm, args), device)


@pytest.mark.parametrize(("width", "dtype"), [(1, float32), (100, float32), (5001, bfloat16), (33_001, float32)])
def test_constant_rows_give_exactly_the_bias(width, dtype, device):
    x = torch.tensor([0.0, 0.1, -7.3, 1234.567], dtype=dtype, device=device)[:, None].repeat(1, width)
    weight, bias = (Input((width,), dtype).build(device) for _ in range(2))
    with use_open_triton(device=device.type, strict=True) as report:
        y = F.layer_norm(x, (width,), weight, bias)
    assert report.hits[FORWARD] == 1
    assert torch.equal(y, bias.expand_as(y))


@pytest.mark.parametrize("width", [100, 5001, 33_001])
def test_variance_survives_a_large_mean(width, device):
    x = Input((3, width), mean=100.0, std=0.01).build(device)
    with use_open_triton(device=device.type, strict=True) as report:
        _, _, rstd = torch.native_layer_norm(x, (width,), None, None, 0.0)
    assert report.hits[FORWARD] == 1
    variance = widened(x).var(1, correction=0, keepdim=True)
    torch.testing.assert_close(widened(rstd) ** -2, variance, rtol=1e-3, atol=0)


def test_a_cached_plan_takes_each_calls_eps(device):
    for eps in (1e-5, 1.0, 1e-12):
        check(norm("eps", (67, 100), eps=eps, x={"std": 0.01}), device)
