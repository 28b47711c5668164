"""What the case table cannot say about group norm: errors, declines, variance and mixed precision."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float32, float64

from tests.verify.cases.group_norm import FORWARD, HITS, SMALL, group
from tests.verify.compare import Case, check, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import Input
from tests.verify.reference import widened

pytestmark = pytest.mark.usefixtures("each_launcher")


def call(name, x, groups=4, weight=None, bias=None, **marks):
    args = (x, weight, bias, *SMALL[:2], 63, groups, 1e-5)
    return Case(name, (FORWARD,), torch.native_group_norm, args, **marks)


@each(
    [
        call("groups that do not divide the channels", Input(SMALL), 5),
        call("wrong weight size", Input(SMALL), weight=Input((11,))),
        call("wrong bias size", Input(SMALL), weight=Input((12,)), bias=Input((13,))),
        call("sizes that are not the input's", Input((3, 12, 7, 8))),
        call("integers", Input(SMALL, torch.int32)),
        call("complex", Input(SMALL, torch.complex64)),
        call("fp64 weight on fp32", Input(SMALL), weight=Input((12,), float64)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_no_samples_fall_back_even_when_strict(device):
    case = Case("no samples", (FORWARD,), F.group_norm, (Input((0, 12, 7)), 4, Input((12,))))
    check_declined(case, device, "empty tensor", strict=True)


def test_half_input_with_fp32_parameters(device):
    case = group("mixed", SMALL, 4, bfloat16, weight={"dtype": float32}, bias={"dtype": float32})
    check_served_or_rejected(dataclasses.replace(case, hits=(FORWARD,)), device)


def test_autocast_gives_natives_dtypes(device):
    def autocast(x, weight, bias, upstream):
        with torch.autocast(device.type, bfloat16):
            y = F.group_norm(x, 4, weight, bias)
        return y, torch.autograd.grad(y, (x, weight, bias), upstream.to(y.dtype))

    parameter = Input((12,), grad=True)
    args = (Input(SMALL, bfloat16, grad=True), parameter, parameter, Input(SMALL, bfloat16))
    check(Case("autocast", HITS, autocast, args), device)


@pytest.mark.parametrize("shape", [SMALL, (1, 4, 201, 203)], ids=str)
def test_variance_survives_a_large_mean(shape, block, device):
    x = Input(shape, mean=100.0, std=0.01).build(device)
    with block(strict=True) as report:
        _, _, rstd = torch.native_group_norm(x, None, None, *shape[:2], x[0, 0].numel(), 2, 0.0)
    assert report.hits[FORWARD] == 1
    variance = widened(x).view(len(x), 2, -1).var(2, correction=0)
    torch.testing.assert_close(widened(rstd) ** -2, variance, rtol=1e-3, atol=0)


def test_a_cached_plan_takes_each_calls_eps(device):
    for eps in (1e-5, 1.0):
        check(group("eps", SMALL, 4, eps=eps, x={"std": 0.01}), device)
