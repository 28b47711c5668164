"""norm_multiply_dropout against the expression that it fuses. The cases have no dropout."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32

import xpu_extension
from tests.benchmark.case import EPS, Benchmark, Operand, bf16, fp16, fp32, maker, training
from tests.benchmark.tuning import shapes
from tests.verify.accuracy import assert_accurate
from tests.verify.compare import Case, gradients
from tests.verify.huge_inputs import HUGE_WIDTH, huge_rows
from tests.verify.inputs import DENSE, FLOATS, FP32, FROZEN, NAN, TRANSPOSED, Input, optional_leaf, short_name
from tests.verify.op_rows import PlannerCall
from tests.verify.random_inputs import random_layouts, random_parameter, random_rows
from tests.verify.reference import moved, widened

FORWARD, BACKWARD = HITS = "norm_multiply_dropout", "norm_multiply_dropout_backward"


def composed(x, u, weight, bias, eps=1e-5):
    """What the op fuses, in PyTorch's own ops."""
    if weight is not None and weight.dtype != x.dtype:
        # Layer norm on a GPU refuses fp32 parameters for a half input.
        return F.layer_norm(x.to(weight.dtype), x.shape[-1:], weight, bias, eps).to(x.dtype) * u
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps) * u


def forward_and_backward(x, u, weight, bias, eps, upstream):
    """The op inside a block. Outside one a GPU would still run its kernels, so the baseline is composed."""
    enabled = xpu_extension.is_enabled()
    y = (xpu_extension.norm_multiply_dropout if enabled else composed)(x, u, weight, bias, eps)
    results = [y, *gradients(y, (x, u, weight, bias), upstream)]
    return results if enabled else [result.clone(memory_format=torch.contiguous_format) for result in results]


def fused(name, shape, dtype=float32, *, eps=1e-5, x=DENSE, u=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes. The five tensors are given as options for `Input`, or None."""
    inputs = (optional_leaf(shape, dtype, options) for options in (x, u))
    parameters = (optional_leaf(shape[-1:], dtype, options) for options in (weight, bias))
    args = (*inputs, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"norm_multiply_dropout {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return fused(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


CASES = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(sized(shape, edge=True) for shape in [(301, 7), (67, 100), (2, 33_001)]),
    sized((5, 8192), bfloat16),
    fused("rank 1", (100,)),
    fused("rank 4", (2, 5, 7, 100)),
    fused("weight only", (67, 100), bias=None),
    fused("bias only", (67, 100), weight=None),
    fused("no parameters", (67, 100), weight=None, bias=None),
    fused("gradient of u alone", (67, 100), x=FROZEN, weight=FROZEN, bias=FROZEN),
    fused("frozen inputs", (67, 100), x=FROZEN, u=FROZEN),
    fused("bf16 with fp32 parameters", (37, 768), bfloat16, weight=FP32, bias=FP32),
    fused("eps 0.1", (67, 100), eps=0.1),
    fused("u split from a wider tensor", (37, 768), bfloat16, u={"pad": 2304, "offset": 768}),
    fused("strided", (67, 100), x={"order": TRANSPOSED}, u={"steps": (1, 2)}, weight={"steps": (2,)}, edge=True),
    fused("expanded u, gradient of a sum", (67, 100), u={"steps": (0, 1)}, upstream={"steps": (0, 0)}),
    fused("mean 100, deviation 0.01", (600, 100), x={"mean": 100.0, "std": 0.01}),
    fused("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    fused("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    fused("bf16 parameter gradients over many rows", (4096, 32), bfloat16, u={"mean": 1.0}, upstream={"mean": 1.0}),
    *(sized(shape, bfloat16, gpu=True) for shape in [(16384, 768), (1_000_003, 32)]),
]

OFFSETS = {"norm_multiply_dropout": lambda offset: fused("", (37, 768), bfloat16, u={"offset": offset})}

PLANNER_CALLS = [
    PlannerCall("fused gating", lambda x, row: xpu_extension.norm_multiply_dropout(x, x, row, row, dropout_ratio=0.1))
]


def random_norm_multiply_dropout(rng):
    shape = random_rows(rng)
    layouts = random_layouts(rng, shape, "x", "u", "upstream")
    return fused("", shape, rng.choice(FLOATS), weight=random_parameter(rng), bias=random_parameter(rng), **layouts)


RANDOM = {random_norm_multiply_dropout: 3}


def gating(x, u, weight, bias, ratio):
    return F.dropout(F.layer_norm(x, weight.shape, weight, bias, EPS) * u, ratio)


def fused_gating(x, u, weight, bias, ratio):
    return xpu_extension.norm_multiply_dropout(x, u, weight, bias, EPS, ratio)


def gating_benchmarks(group: str, x: Operand) -> list[Benchmark]:
    row, name = Operand(x.dtype, x.sizes[-1:]), "norm_multiply_dropout"

    def dropping(ratio):
        return lambda device, small=False: (*maker(x, x, row, row)(device, small), ratio)

    forward = Benchmark(f"{name} {x}", group, dropping(0.1), gating, (name,), 3 * x.nbytes, fused_gating, dropping(0.0))
    return [forward, training(forward, f"{name}_backward", 8 * x.nbytes)]


BENCHMARKS = [
    *gating_benchmarks("norms", bf16(131072, 512)),
    *gating_benchmarks("norms", fp16(65536, 1024)),
    gating_benchmarks("other", bf16(20000, 3072))[1],
    *gating_benchmarks("weak", fp32(32768, 768)),
]


def sweeps():
    from tests.benchmark.tuning import candidates

    for x in *(shapes.rows_of(bf16, width) for width in (512, 1024, 3072)), fp32(32768, 768):
        yield from candidates.epilogue_sweeps(*gating_benchmarks("", x), x)


@pytest.mark.gpu
@pytest.mark.usefixtures("one_huge_test_at_a_time")
def test_norm_multiply_dropout_is_right_in_the_first_and_last_rows(block, device):
    ops, ratio = torch.ops.xpu_extension, 0.25
    x, ends, upstream = huge_rows(HUGE_WIDTH, device)
    # No product is zero, so the zeros of the output are its mask. To save memory x is its own gate.
    x.uniform_(1, 3)
    weight, bias = torch.empty_like(x[0]).uniform_(-1, 1), torch.empty_like(x[0]).uniform_(3, 4)
    seed = torch.tensor([7], device=device)
    with block(strict=True, exclude="index") as report:
        y, mean, rstd, mask = ops.norm_multiply_dropout(x, x, weight, bias, seed, 1e-5, ratio, x.dtype)
        y = y[ends]
        gradients = ops.norm_multiply_dropout_backward(
            upstream, x, x, weight, bias, mean, rstd, mask, ratio, [True] * 4
        )
    assert report.hits == dict.fromkeys(HITS, 1)
    ours = y, (gradients[0][ends], gradients[1][ends], *gradients[2:])
    small = x[ends], x[ends], weight, bias, upstream[ends]
    del x, upstream, gradients

    kept = y != 0
    assert float(kept[128:].float().mean()) == pytest.approx(1 - ratio, abs=0.005)
    assert len(kept.unique(dim=0)) == len(kept)

    def expected(convert):
        *leaves, upstream = map(convert, small)
        y = composed(*(leaf.requires_grad_() for leaf in leaves)) * kept.to(upstream.device) / (1 - ratio)
        return y, torch.autograd.grad(y, leaves, upstream)

    assert_accurate(moved(ours), moved(expected(torch.clone)), expected(widened))
