"""Comparing a fused module with its original, and both with float64."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.verify.accuracy import assert_accurate
from xpu_extension import fuse, use_open_triton

KERNELS = {
    **dict.fromkeys(("rms_norm", "layer_norm"), "fused_norm"),
    **dict.fromkeys(("tanh_gelu", "quick_gelu", "gated_mlp"), "fused_activation"),
    **dict.fromkeys(("group_norm", "instance_norm"), "channels_last_norm"),
}


class Precision(NamedTuple):
    input: torch.dtype = torch.float32
    parameters: torch.dtype = torch.float32
    autocast: torch.dtype | None = None


PRECISIONS = {
    "fp32": Precision(),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp16": Precision(torch.float16, torch.float16),
    "fp32 parameters": Precision(torch.bfloat16),
    "bf16 parameters": Precision(torch.float32, torch.bfloat16),
    "autocast": Precision(autocast=torch.bfloat16),
    "autocast of bf16": Precision(torch.bfloat16, autocast=torch.bfloat16),
}


class WithoutCasts(TorchFunctionMode):
    """Keeps a forward that says `.float()` in float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_cast = function in (Tensor.float, Tensor.to, Tensor.type, Tensor.type_as)
        return args[0] if is_cast else function(*args, **kwargs or {})


def fused_ops(device):
    """A block that serves nothing else, since the interpreter is slow."""
    return use_open_triton(device=device.type, strict=True, include=sorted(set(KERNELS.values())))


def with_fused_copy(module, device):
    fused = copy.deepcopy(module.to(device))
    assert fuse(fused)
    return module, fused


def upstream_of(y):
    """Random, and exact in every dtype."""
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").mul(16).round().div(16)


def step(module, x, autocast=None):
    """The result and every gradient."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = module(x)
    upstream = upstream_of(y)
    return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], upstream.to(y), allow_unused=True)


def three_ways(module, fused, x, autocast=None):
    """(ours, the original's, float64's), and the hits."""
    with fused_ops(x.device) as report:
        ours = step(fused, x, autocast)
    exact, wide = copy.deepcopy(module).to("cpu", torch.float64), x.to("cpu", torch.float64)
    with WithoutCasts():
        y = exact(wide.requires_grad_())
    upstream = upstream_of(y)
    reference = y.detach(), *torch.autograd.grad(y, [wide, *exact.parameters()], upstream.double(), allow_unused=True)
    sides = ours, step(module, x, autocast), reference
    return [[one if one is None else one.cpu() for one in side] for side in sides], report.hits


def check_fuses(module, pattern, draw, device, precision=PRECISIONS["fp32"]):
    """It runs as one kernel each way, with the original's dtypes and strides, and is as accurate."""
    fused = copy.deepcopy(module.to(device, precision.parameters))
    found = fuse(fused)
    assert [one.pattern for one in found] == [pattern], str(found)

    def run():
        return three_ways(module, fused, draw(device, precision.input), precision.autocast)

    (ours, native, reference), hits = run()
    assert dict(hits) == {KERNELS[pattern]: 1, f"{KERNELS[pattern]}_backward": 1}
    assert_accurate(ours, native, reference, lambda: run()[0])
    if KERNELS[pattern] != "channels_last_norm":
        assert ours[0].stride() == native[0].stride()
    return ours, native, reference


def assert_close(ours, native):
    """For fp32 results of several steps, whose rounding errors scale with the largest element."""
    for one, other in zip(ours, native, strict=True):
        assert (one is None) == (other is None)
        if other is not None:
            torch.testing.assert_close(one, other, rtol=0, atol=2e-5 * float(other.detach().abs().max()))


def check_agrees(module, fused, x):
    """Returns the hits."""
    with fused_ops(x.device) as report:
        ours = step(fused, x)
    assert_close(ours, step(module, x))
    return report.hits
