"""Batch norm, through PyTorch's own ops and cuDNN's."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, nn

from tests.benchmark.case import EPS, Benchmark, bf16, fp16, fp32, training
from tests.benchmark.tuning import shapes
from tests.verify.compare import Case, check_rejected, each, gradients, saving
from tests.verify.inputs import DENSE, FLOATS, FP32, FROZEN, NAN, Input, leaf, optional_leaf, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_layouts, random_parameter
from tests.verify.reference import widened
from xpu_extension import is_enabled

FORWARD, BACKWARD = HITS = "native_batch_norm", "native_batch_norm_backward"
CUDNN_FORWARD, CUDNN_BACKWARD = CUDNN_HITS = "cudnn_batch_norm", "cudnn_batch_norm_backward"
SMALL = (3, 8, 5, 8)


def last(shape):
    return {"order": (0, *range(2, len(shape)), 1)}


def batch(
    name,
    shape,
    dtype=float32,
    *,
    running="update",
    x=DENSE,
    upstream=None,
    weight=DENSE,
    bias=DENSE,
    cudnn=False,
    **marks,
):
    """Both passes. `running` is None, "update" or "use". The gradient is laid out as `x` is, unless it is given."""

    def call(x, weight, bias, running_mean, running_var, upstream):
        # PyTorch's channels_last backward on the CPU misreads a strided weight.
        scale = weight if weight is None or is_enabled() else weight.contiguous()
        with torch.backends.cudnn.flags(enabled=cudnn):
            y = F.batch_norm(x, running_mean, running_var, scale, bias, running != "use", 0.3, 0.1)
        if not is_enabled() and len(x) == 1:
            upstream = upstream.clone(memory_format=torch.contiguous_format)  # as in test_instance_norm.py
        return y, running_mean, running_var, gradients(y, (x, weight, bias), upstream)

    weight, bias = (optional_leaf(shape[1:2], dtype, options) for options in (weight, bias))
    wide = weight.dtype if weight else dtype
    statistics = (Input(shape[1:2], wide), Input(shape[1:2], wide, mean=2.0, std=0.2)) if running else (None, None)
    upstream = {key: x[key] for key in x.keys() & {"order"}} if upstream is None else upstream
    args = optional_leaf(shape, dtype, x), weight, bias, *statistics, Input(shape, dtype, **upstream)
    name = f"batch_norm {name} {shape} {short_name(dtype)}"
    if not cudnn:
        return Case(name, HITS, call, args, **marks)
    hits = CUDNN_FORWARD, BACKWARD if running == "use" else CUDNN_BACKWARD
    return Case(f"cuDNN {name}", hits, call, args, gpu=True, **marks)


def both_layouts(name, shape, dtype=float32, x=DENSE, **options):
    return [
        batch(name, shape, dtype, x=x, **options),
        batch(f"{name} channels_last", shape, dtype, x=x | last(shape), **options),
    ]


MIXED = {"weight": FP32, "bias": FP32}
CASES = [
    *(case for dtype in FLOATS for case in both_layouts("training", SMALL, dtype, edge=dtype == float32)),
    *both_layouts("fp32 parameters", SMALL, bfloat16, **MIXED),
    *both_layouts("evaluation", SMALL, running="use", edge=True),
    *both_layouts("frozen", SMALL, bfloat16, running="use", weight=FROZEN, bias=FROZEN),
    *both_layouts("bare", SMALL, running=None, weight=None, bias=None),
    *both_layouts("frozen input", SMALL, x=FROZEN),
    *both_layouts("frozen weight", SMALL, weight=FROZEN),
    batch("strided parameters", SMALL, weight={"steps": (2,)}, bias={"steps": (3,)}),
    batch("strided parameters", (9, 8, 3, 3), weight={"steps": (2,)}, bias={"steps": (3,)}),
    *both_layouts("gradient of a sum", SMALL, running="use", upstream={"steps": (0, 0, 0, 0)}),
    *both_layouts("gradient of a spatial mean", SMALL, upstream={"steps": (1, 1, 0, 0)}),
    *both_layouts("sliced", SMALL, x={"steps": (1, 2, 1, 1), "offset": 1}),
    *both_layouts("volumes", (2, 5, 3, 5, 7)),
    *both_layouts("sequences", (4, 3, 100), bfloat16),
    *both_layouts("mean 100, deviation 0.01", (9, 40, 4, 12), x={"mean": 100.0, "std": 0.01}),
    *both_layouts("squares that overflow", SMALL, float16, x={"std": 1000.0}),
    *both_layouts("nan in one channel", (8, 8, 3, 3), x={"put": (((1, 4, 2, 2), NAN),)}),
    batch("features", (37, 50), edge=True),
    batch("features", (2, 1), running="use"),
    batch("transposed features", (37, 50), x={"order": (1, 0)}),
    batch("single pixels", (9, 12, 1, 1)),
    batch("small planes", (9, 24, 7, 7), bfloat16, edge=True),
    batch("small planes", (70, 5, 7, 7), running="use"),
    batch("small planes in splits", (90, 4, 7, 7)),
    batch("planes wider than two warps' loads", (9, 8, 13, 13)),
    batch("many samples of odd width", (3001, 19)),
    batch("several splits", (3, 2, 101, 104), edge=True),
    batch("three launches", (3, 12, 30, 31), x=last(SMALL), edge=True),
    batch("three launches", (2, 8, 40, 41), x=last(SMALL), edge=True),
    batch("channels_last gradient", SMALL, upstream=last(SMALL)),
    batch("channels_last gradient", (2, 8, 64, 64), upstream=last(SMALL)),
    batch("contiguous gradient", SMALL, x=last(SMALL), upstream=DENSE),
    batch("contiguous gradient", (2, 8, 64, 64), x=last(SMALL), upstream=DENSE),
    *(
        case
        for shape in [(64, 64, 56, 56), (128, 1024, 14, 14), (256, 512, 7, 7), (8, 3, 512, 511), (16, 100, 35, 35)]
        for dtype in (float32, bfloat16)
        for case in both_layouts("large", shape, dtype, **MIXED, gpu=True)
    ),
    *both_layouts("large evaluation", (8, 256, 80, 108), bfloat16, running="use", **MIXED, gpu=True),
    batch("many samples", (140_000, 1), gpu=True),
    batch("many samples", (65536, 512), gpu=True),
    *(batch("many samples", (200_003, 19), running=running, gpu=True) for running in ("update", "use")),
    batch("many samples", (100_003, 131), bfloat16, **MIXED, gpu=True),
    batch("many samples", (140_000, 3, 4), float64, gpu=True),
    *(
        case
        for shape, running in itertools.product([SMALL, (2, 8, 3, 5, 8), (32, 64, 28, 28)], ("update", "use", None))
        for case in both_layouts(f"running={running}", shape, running=running, cudnn=True)
    ),
    *both_layouts("fp32 parameters", (32, 64, 28, 28), float16, **MIXED, cudnn=True),
    batch("sequences", (4, 3, 100), cudnn=True),
    batch("channels_last gradient", SMALL, upstream=last(SMALL), cudnn=True),
    batch("contiguous gradient", SMALL, x=last(SMALL), upstream=DENSE, cudnn=True),
]

OPINFO = [OpInfo("native_batch_norm", FORWARD, (bfloat16,), errors_reach=False, written=lambda args: args[2:4])]


def own(x, weight):
    """Without a bias it stays off cuDNN."""
    return F.batch_norm(x, None, None, weight, None, True)


def channels_last(x, weight):
    return own(x.transpose(1, -1).contiguous().transpose(1, -1), weight)


def evaluated(x, weight):
    return F.batch_norm(x, torch.full_like(weight, 0.5), torch.full_like(weight, 2), weight, None, False)


def cudnn(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, True)


GRADIENTS = [
    *(
        Case(f"batch_norm {one.__name__}", HITS, one, (leaf(2, 3, 5), leaf(3)))
        for one in (own, channels_last, evaluated)
    ),
    Case("cuDNN batch_norm", CUDNN_HITS, cudnn, (leaf(2, 3, 5), leaf(3), leaf(3)), gpu=True),
]

SAVING = [
    *(row for one in (own, channels_last) for row in saving(f"batch_norm {one.__name__}", HITS, one, SMALL, 1)),
    *(
        Case(
            f"cuDNN batch_norm {short_name(dtype)}",
            CUDNN_HITS,
            cudnn,
            (
                leaf(*shape, dtype=dtype, **last(shape)),
                *[leaf(shape[1], dtype=float32)] * 2,
                Input(shape, dtype, **last(shape)),
            ),
            gpu=True,
        )
        for dtype, shape in [(float32, SMALL), (float16, (32, 64, 28, 28))]
    ),
]

OFFSETS = {
    "batch_norm": lambda offset: batch("", SMALL, bfloat16, x={"offset": offset}),
    "batch_norm channels_last": lambda offset: batch("", SMALL, bfloat16, x={"offset": offset} | last(SMALL)),
}

PLANNER_CALLS = [
    PlannerCall("batch norm", lambda x, row: torch.native_batch_norm(x, row, row, None, None, True, 0.1, EPS))
]


def random_batch_norm(rng):
    shape = rng.choice((2, 3, 9)), rng.choice((1, 3, 8)), *rng.choices((1, 2, 7, 8), k=rng.randint(0, 3))
    weight = random_parameter(rng)
    options = {
        "weight": weight,
        "bias": weight and random_parameter(rng),
        **random_layouts(rng, shape, "x", "upstream"),
    }
    return batch("", shape, rng.choice(FLOATS), running=rng.choice((None, "update", "use")), **options)


RANDOM = {random_batch_norm: 12}


def batch_norm_benchmarks(group, x, trains=True):
    """The parameters are in fp32, as under autocast."""

    def batch_norm(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, trains, 0.1, EPS)

    def make(device, small=False):
        *tensors, variance = (one.make(device, small) for one in (x, *[fp32(x.sizes[1])] * 4))
        return *tensors, variance.abs() + 0.5

    name = f"batch_norm {x}{'' if trains else ' eval'}"
    forward = Benchmark(name, group, make, batch_norm, ("batch_norm",), 2 * x.nbytes)
    both = training(forward, "batch_norm", 5 * x.nbytes)

    def make_both(device, small=False):
        *rest, mean, variance = both.make(device, small)
        return *rest, mean.detach(), variance.detach()

    return [forward, dataclasses.replace(both, make=make_both)]


LAST = {"layout": "channels_last"}
BENCHMARKS = [
    *(
        row
        for x in (
            *(bf16(128, 256, 56, 56), bf16(128, 256, 56, 56, **LAST), bf16(256, 2048, 7, 7)),
            *(bf16(128, 1024, 14, 14, **LAST), bf16(32, 32, 256, 256), fp16(128, 256, 56, 56, **LAST)),
            *(fp32(64, 128, 56, 56), fp32(65536, 512)),
        )
        for row in batch_norm_benchmarks("conv", x)
    ),
    *batch_norm_benchmarks("conv", bf16(8, 256, 160, 216), trains=False),
]


def survey(rng):
    inputs = shapes.images(rng), shapes.images(rng, **LAST), shapes.matrix(rng, 4096)
    return [rng.choice(batch_norm_benchmarks("", x, trains=rng.random() < 0.75)) for x in inputs]


def sweeps():
    from tests.benchmark.tuning import candidates

    for x in bf16(128, 256, 56, 56, **LAST), bf16(128, 1024, 14, 14, **LAST), bf16(256, 2048, 7, 7), fp32(65536, 512):
        yield from candidates.column_sweeps(batch_norm_benchmarks("", x)[1])
    for x in bf16(128, 256, 56, 56), bf16(32, 32, 256, 256):
        yield from candidates.group_split_sweeps(*batch_norm_benchmarks("", x))


def invalid(name, x, weight=None, mean=None, variance=None, trains=True):
    return Case(name, (), lambda *args: F.batch_norm(*args, None, trains), (x, mean, variance, weight))


VECTOR = Input(SMALL[1:2])


@each(
    [
        invalid("integers", Input(SMALL, torch.int32), None, VECTOR, VECTOR),
        invalid("fp64 weight", Input(SMALL), Input(SMALL[1:2], float64), VECTOR, VECTOR, trains=False),
        invalid("short weight", Input(SMALL), Input((5,)), VECTOR, VECTOR),
        invalid("short statistics", Input(SMALL), None, VECTOR, Input((5,))),
        invalid("a mean alone", Input(SMALL), None, VECTOR),
        invalid("evaluation without statistics", Input(SMALL), trains=False),
        invalid("one value a channel", Input((1, 8)), None, VECTOR, VECTOR),
    ]
)
def test_an_invalid_call_raises_pytorchs_error_and_changes_no_statistic(case, device):
    check_rejected(case, device)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_a_module_with_a_cumulative_average_trains_and_evaluates_like_native(kind, memory_format, block, device):
    native = kind(SMALL[1], eps=0.1, momentum=None, device=device)
    ours = copy.deepcopy(native)
    *batches, upstream = (
        Input(SMALL, mean=1.0).build(device).contiguous(memory_format=memory_format) for _ in range(4)
    )

    def run(module):
        for x in batches[:2]:
            module(x).backward(upstream)
        return module.eval()(batches[2]), module.state_dict(), module.weight.grad, module.bias.grad

    with block(strict=True, include="batch_norm") as report:
        results = run(ours)
    assert (report.hits["batch_norm"], report.hits.total(), report.fallbacks) == (3, 5, {})
    torch.testing.assert_close(results, run(native), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_past_32_bit_offsets(memory_format, block, device):
    """Every sample is the same one, so that one decides the statistics."""
    sample = torch.randn(1, 64, 64, 64, dtype=float16, device=device)
    x = sample.expand(2**13 + 8, -1, -1, -1).contiguous(memory_format=memory_format).requires_grad_()
    with block(strict=True) as report:
        y = F.batch_norm(x, None, None, training=True)
        (d_x,) = torch.autograd.grad(y, x, sample.flip(2).expand_as(x))
    assert all(report.hits[overload] == 1 for overload in HITS)
    small = widened(sample).requires_grad_()
    expected = F.batch_norm(small, None, None, training=True)
    for ours, wide in zip((y, d_x), (expected, *torch.autograd.grad(expected, small, small.flip(2))), strict=True):
        torch.testing.assert_close(
            widened(ours[[0, -1]].detach()), wide.detach().expand(2, -1, -1, -1), rtol=2e-3, atol=2e-3
        )
