"""Group norm and its backward."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import EPS, bf16, channel_norm_benchmarks, fp16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.compare import (
    Case,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    each,
    gradients,
    saving,
)
from tests.verify.huge_inputs import HUGE_WIDTH
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, FROZEN, NAN, Input, leaf, optional_leaf, short_name
from tests.verify.op_rows import HugeNorm, OpInfo, PlannerCall
from tests.verify.random_inputs import random_batch
from tests.verify.reference import widened

pytestmark = pytest.mark.usefixtures("each_launcher")

FORWARD, BACKWARD = HITS = "native_group_norm", "native_group_norm_backward"
SMALL = (3, 12, 7, 9)


def forward_and_backward(x, groups, weight, bias, eps, upstream):
    y = torch.group_norm(x, groups, weight, bias, eps)
    return y, gradients(y, (x, weight, bias), upstream)


def group(name, shape, groups, dtype=float32, *, eps=1e-5, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes. The four tensors are given as options for `Input`, or None."""
    parameters = (optional_leaf(shape[1:2], dtype, options) for options in (weight, bias))
    args = (optional_leaf(shape, dtype, x), groups, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"group_norm {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, groups, dtype=float32, **marks):
    return group(f"{shape} in {groups} {short_name(dtype)}", shape, groups, dtype, **marks)


def saved(dtype):
    parameter = Input(SMALL[1:2], dtype)
    args = (Input(SMALL, dtype), parameter, parameter, *SMALL[:2], math.prod(SMALL[2:]), 4, 1e-5)
    return Case(f"group_norm statistics {short_name(dtype)}", (FORWARD,), torch.native_group_norm, args)


CASES = [
    *(sized(SMALL, 4, dtype, edge=dtype == float32) for dtype in FLOATS),
    *(saved(dtype) for dtype in (float32, bfloat16)),
    sized((1, 48, 32, 32), 16),
    sized((37, 60), 3, edge=True),
    sized((3, 10, 33), 1),
    sized((2, 6, 3, 5, 7), 6),
    sized((2, 64, 14, 14), 2, bfloat16, edge=True),
    sized((2, 128, 7, 7), 2, bfloat16),
    sized((2, 6, 28, 28), 2),
    sized((2, 6, 27, 27), 2),
    sized((301, 8, 2, 2), 2, bfloat16),
    sized((2, 8, 64, 64), 2, bfloat16),
    sized((2, 10, 67, 69), 2, edge=True),
    sized((1, 2, 301, 303), 1, float16, edge=True),
    sized((2, 700, 6, 6), 1, edge=True),
    sized((2, 36_000), 1, bfloat16),
    group("large groups, no parameters", (2, 10, 67, 69), 2, weight=None, bias=None),
    group("large groups, gradient of a sum", (2, 10, 67, 69), 2, upstream={"steps": (0, 0, 0, 0)}),
    group("medium groups, gradient of a sum", (2, 4, 40, 40), 2, upstream={"steps": (0, 0, 0, 0)}),
    group("weight only", SMALL, 4, bias=None),
    # PyTorch cannot give the gradient of a bias that has no weight.
    group("bias only", SMALL, 4, weight=None, bias=FROZEN),
    group("no parameters", SMALL, 4, weight=None, bias=None),
    group("frozen input", SMALL, 4, x=FROZEN),
    group("frozen weight", SMALL, 4, weight=FROZEN),
    group("large groups, frozen input", (2, 10, 67, 69), 2, x=FROZEN),
    group("eps 0.1", SMALL, 4, eps=0.1),
    group("channels_last", SMALL, 4, x={"order": CHANNELS_LAST}),
    group("strided input and gradient", SMALL, 4, x={"steps": (1, 1, 1, 2)}, upstream={"order": (3, 1, 0, 2)}),
    group("gradient of a sum", SMALL, 4, upstream={"steps": (0, 0, 0, 0)}),
    group("strided parameters", SMALL, 4, weight={"steps": (2,)}, bias={"steps": (3,)}),
    group("mean 100, deviation 0.01", (50, 12, 7, 9), 4, x={"mean": 100.0, "std": 0.01}),
    group("fp16 whose squares overflow", SMALL, 4, float16, x={"std": 1000.0}),
    group("nan in one group", SMALL, 4, x={"put": (((1, 4, 2, 3), NAN),)}),
    sized((8, 320, 64, 64), 32, float16, gpu=True),
    sized((32, 256, 14, 14), 32, bfloat16, gpu=True),
    sized((1, 32, 512, 512), 4, gpu=True),
    sized((2, 600, 96, 96), 1, bfloat16, gpu=True),
    sized((2, 8, 300, 300), 2, float64, gpu=True),
    sized((70_001, 8, 3, 3), 2, gpu=True),
    sized((4, 40_000), 2, gpu=True),
]

OPINFO = [OpInfo("nn.functional.group_norm", FORWARD, (bfloat16,), thinned=True, errors_reach=False)]


def in_two_groups(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


GRADIENTS = [Case("group_norm", HITS, in_two_groups, (leaf(2, 6, 5), leaf(6), leaf(6)))]

SAVING = saving("group_norm", HITS, in_two_groups, (3, 6, 7, 9), parameters=2)


def huge_passes(x, upstream, weight, kept=slice(None)):
    """Each row is a sample of 16 channels in 4 groups."""
    sizes, weight = (len(x), 16, x.shape[1] // 16, 4), weight[:16]
    x, upstream = x.view(sizes[:3]), upstream.view(sizes[:3])
    y, mean, rstd = torch.native_group_norm(x, weight, weight, *sizes, 1e-5)
    y = y[kept]
    x_gradient, *parameter_gradients = torch.ops.aten.native_group_norm_backward(
        upstream, x, mean, rstd, weight, *sizes, (True, True, True)
    )
    return y, x_gradient[kept], *parameter_gradients


HUGE = [HugeNorm("group_norm", huge_passes, FORWARD, width) for width in (HUGE_WIDTH, 2**18)]

OFFSETS = {"group_norm": lambda offset: group("", (2, 12, 8, 8), 3, bfloat16, x={"offset": offset})}

PLANNER_CALLS = [PlannerCall("group norm", lambda x, row: F.group_norm(x, 1, row, row))]


def random_group_norm(rng):
    groups = rng.randint(1, 3)
    shape, options = random_batch(rng, groups * rng.choice((2, 3, 5)))
    return group("", shape, groups, rng.choice(FLOATS), **options)


RANDOM = {random_group_norm: 3}


def group_norm(x, weight, bias):
    return F.group_norm(x, math.gcd(32, x.shape[1]), weight, bias, EPS)


BENCHMARKS = [
    *channel_norm_benchmarks("norms", group_norm, bf16(8, 320, 128, 128)),
    channel_norm_benchmarks("other", group_norm, bf16(64, 256, 28, 28))[1],
    channel_norm_benchmarks("other", group_norm, bf16(128, 1024, 14, 14))[1],
    *(
        row
        for x in (fp16(32, 256, 32, 32), fp16(16, 640, 32, 32))
        for row in channel_norm_benchmarks("weak", group_norm, x)
    ),
]


def survey(rng):
    return [channel_norm_benchmarks("", group_norm, shapes.images(rng))[both] for both in (0, 1)]


def sweeps():
    from tests.benchmark.tuning import candidates

    for x in bf16(8, 320, 128, 128), bf16(2, 512, 256, 256):
        yield from candidates.group_split_sweeps(*channel_norm_benchmarks("", group_norm, x))
    sizes = (256, 28), (512, 28), (256, 14), (1024, 14), (2048, 7), (64, 56), (256, 27)
    for x in [
        *(bf16(128, channels, side, side) for channels, side in sizes),
        fp32(128, 512, 14, 14),
        fp16(32, 256, 32, 32),
    ]:
        yield from candidates.group_sweeps(*channel_norm_benchmarks("", group_norm, x))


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
