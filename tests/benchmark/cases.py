"""The table of benchmark cases."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

import xpu_extension
from tests.benchmark import fused_cases, model_cases
from tests.benchmark.case import Benchmark, Operand, bf16, fp16, fp32, maker, training
from tests.benchmark.model_cases import HEADS

EPS = 1e-5


def add(a, b):
    return a + b


def add_in_place(a, b):
    return a.add_(b)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def layer_norm_backward(grad, x, weight, bias, mean, rstd):
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, bias, [True] * 3)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def rms_norm_backward(grad, x, weight, rstd):
    return torch.ops.aten._fused_rms_norm_backward(grad, x, weight.shape, rstd, weight, [True] * 2)


def instance_norm(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias, eps=EPS)


def group_norm(x, weight, bias):
    return F.group_norm(x, math.gcd(32, x.shape[1]), weight, bias, EPS)


def gating(x, u, weight, bias, ratio):
    return F.dropout(layer_norm(x, weight, bias) * u, ratio)


def fused_gating(x, u, weight, bias, ratio):
    return xpu_extension.norm_multiply_dropout(x, u, weight, bias, EPS, ratio)


def sum_over(x, dims):
    return x.sum(dims)


def mean_of_rows(x):
    return x.mean(-1)


def zero(x):
    return x.zero_()


def add_case(group: str, a: Operand, b: Operand, in_place=False) -> Benchmark:
    """The result has the shape and dtype of `a`."""
    op, sign, run = ("add_", "+=", add_in_place) if in_place else ("add", "+", add)
    return Benchmark(f"{op} {a} {sign} {b}", group, maker(a, b), run, (f"{op}.Tensor",), 2 * a.nbytes + b.nbytes)


def layer_norm_case(group: str, x: Operand) -> Benchmark:
    row = Operand(x.dtype, x.sizes[-1:])
    moved = 2 * x.nbytes + 2 * row.nbytes
    return Benchmark(f"layer_norm {x}", group, maker(x, row, row), layer_norm, ("native_layer_norm",), moved)


def layer_norm_backward_case(group: str, x: Operand) -> Benchmark:
    row = Operand(x.dtype, x.sizes[-1:])

    def make(device, small=False):
        grad, inputs, weight, bias = maker(x, x, row, row)(device, small)
        _, mean, rstd = torch.native_layer_norm(inputs, weight.shape, weight, bias, EPS)
        return grad, inputs, weight, bias, mean, rstd

    moved = 3 * x.nbytes + 3 * row.nbytes + 2 * fp32(*x.sizes[:-1]).nbytes
    return Benchmark(
        f"layer_norm_backward {x}", group, make, layer_norm_backward, ("native_layer_norm_backward",), moved
    )


def layer_norm_training_case(group: str, x: Operand) -> Benchmark:
    return training(layer_norm_case(group, x), "native_layer_norm_backward", 5 * x.nbytes)


def rms_norm_case(group: str, x: Operand) -> Benchmark:
    make = maker(x, Operand(x.dtype, x.sizes[-1:]))
    return Benchmark(f"rms_norm {x}", group, make, rms_norm, ("_fused_rms_norm",), 2 * x.nbytes)


def rms_norm_backward_case(group: str, grad: Operand) -> Benchmark:
    """The layout is the upstream gradient's alone."""

    def make(device, small=False):
        upstream, weight = maker(grad, Operand(grad.dtype, grad.sizes[-1:]))(device, small)
        x = torch.randn_like(upstream, memory_format=torch.contiguous_format)
        return upstream, x, weight, torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)

    overloads = ("_fused_rms_norm_backward",)
    return Benchmark(f"rms_norm_backward {grad}", group, make, rms_norm_backward, overloads, 3 * grad.nbytes)


def plane_norm_cases(group: str, run: Callable, x: Operand) -> list[Benchmark]:
    """Forward, and forward with backward."""
    channel, name = Operand(x.dtype, x.sizes[1:2]), run.__name__
    forward = Benchmark(f"{name} {x}", group, maker(x, channel, channel), run, (name,), 2 * x.nbytes)
    return [forward, training(forward, name, 5 * x.nbytes)]


def gating_cases(group: str, x: Operand) -> list[Benchmark]:
    row, name = Operand(x.dtype, x.sizes[-1:]), "norm_multiply_dropout"

    def dropping(ratio):
        return lambda device, small=False: (*maker(x, x, row, row)(device, small), ratio)

    forward = Benchmark(f"{name} {x}", group, dropping(0.1), gating, (name,), 3 * x.nbytes, fused_gating, dropping(0.0))
    return [forward, training(forward, f"{name}_backward", 8 * x.nbytes)]


def sum_case(group: str, x: Operand, dims: list[int]) -> Benchmark:
    def make(device, small=False):
        return x.make(device, small), dims

    moved = x.nbytes + x.nbytes // math.prod(x.sizes[dim] for dim in dims)
    return Benchmark(f"sum {x} over {dims}", group, make, sum_over, ("sum.dim_IntList",), moved)


CASES = [
    add_case("core", bf16(8192, 8192), bf16(8192, 8192)),
    add_case("core", bf16(16384, 4096), bf16(4096)),
    add_case("core", fp32(8192, 4096), bf16(8192, 4096)),
    add_case("core", bf16(8192, 8192), bf16(8192, 8192, layout="transposed")),
    add_case("core", fp16(32, 256, 64, 64), fp16(1, 256, 1, 1)),
    *(
        build("core", x)
        for x in (
            bf16(32768, 768),
            fp32(16384, 1024),
            bf16(8192, 4096),
            bf16(4096, 8192),
            bf16(1024, 32768),
            bf16(262144, 128),
            bf16(8192, 5001),
        )
        for build in (layer_norm_case, layer_norm_backward_case)
    ),
    sum_case("core", bf16(16384, 4096), [0]),
    sum_case("core", bf16(16384, 4096), [1]),
    sum_case("core", fp32(8192, 8192), [0, 1]),
    sum_case("core", bf16(32768, 768), [0]),
    sum_case("core", bf16(64, 256, 56, 56), [0, 2, 3]),
    sum_case("core", fp32(8, 32, 2048, 128, layout=(0, 2, 1, 3)), [0, 1, 2]),
    sum_case("core", bf16(4194304, 16), [1]),
    sum_case("core", bf16(4194304, 16), [0]),
    sum_case("core", bf16(64, 512, 2048), [1]),
    *(
        build("norms", x)
        for x in (bf16(8192, 4096), bf16(524288, 128))
        for build in (rms_norm_case, rms_norm_backward_case)
    ),
    *plane_norm_cases("norms", instance_norm, fp32(16, 64, 256, 256)),
    *plane_norm_cases("norms", instance_norm, fp16(32, 256, 32, 32)),
    *plane_norm_cases("norms", group_norm, bf16(8, 320, 128, 128)),
    *gating_cases("norms", bf16(131072, 512)),
    *gating_cases("norms", fp16(65536, 1024)),
    *model_cases.CASES,
    *fused_cases.CASES,
    add_case("other", bf16(8191, 5003), bf16(5003)),
    add_case("other", fp16(128, 96, 56, 56, layout="channels_last"), fp16(1, 96, 1, 1)),
    add_case("other", fp32(16, 1024, 1536), bf16(16, 1024, 1536), in_place=True),
    add_case("other", bf16(2048, 768), bf16(2048, 768)),
    layer_norm_case("other", bf16(128, 96, 56, 56, layout=(0, 2, 3, 1))),
    layer_norm_backward_case("other", bf16(401408, 96)),
    layer_norm_training_case("other", fp16(100352, 384)),
    layer_norm_case("other", fp32(12345, 1536)),
    layer_norm_backward_case("other", bf16(6000, 5120)),
    layer_norm_case("other", bf16(2048, 12288)),
    layer_norm_backward_case("other", bf16(2048, 12288)),
    layer_norm_case("other", fp32(24, 1048576)),
    layer_norm_backward_case("other", bf16(2048, 1024)),
    sum_case("other", bf16(2048, 50257), [0]),
    sum_case("other", fp32(2048, 50257), [1]),
    sum_case("other", bf16(256, 192, 28, 28, layout="channels_last"), [0, 2, 3]),
    sum_case("other", fp32(24, 1000003), [1]),
    sum_case("other", bf16(4096, 768), [0]),
    rms_norm_backward_case("other", bf16(8, 32, 2048, 128, layout=(0, 2, 1, 3))),
    plane_norm_cases("other", group_norm, bf16(64, 256, 28, 28))[1],
    plane_norm_cases("other", group_norm, bf16(128, 1024, 14, 14))[1],
    plane_norm_cases("other", instance_norm, bf16(256, 2048, 7, 7))[1],
    plane_norm_cases("other", instance_norm, fp32(2, 4, 160, 160, 160))[1],
    gating_cases("other", bf16(20000, 3072))[1],
    Benchmark(
        "div bf16 8x2048x32x128 / bf16 8x2048x32x128",
        "other",
        maker(HEADS, HEADS),
        torch.div,
        ("div.Tensor",),
        3 * HEADS.nbytes,
    ),
    Benchmark("zero_ bf16 8x2048x32x128", "other", maker(HEADS), zero, ("zero_",), HEADS.nbytes),
    Benchmark("mean bf16 8x2048x32x128 over [3]", "other", maker(HEADS), mean_of_rows, ("mean.dim",), HEADS.nbytes),
    *model_cases.OTHER_CASES,
]
GROUPS = list(dict.fromkeys(case.group for case in CASES))
