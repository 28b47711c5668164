"""mean. Sum's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8

from tests.benchmark.case import QUERIES, Benchmark, maker
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import HALVES
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INF, NAN, TRANSPOSED, Input, leaf, matrix, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_dims, random_input, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

HITS = ("mean.dim",)


def mean(name, x, dim, keepdim=False, dtype=None, **marks):
    return Case(f"mean {name}", HITS, lambda x, dtype: x.mean(dim, keepdim, dtype=dtype), (x, dtype), **marks)


CASES = [
    *(mean(f"{short_name(dtype)} rows", matrix(dtype), 1) for dtype in FLOATS),
    *(
        mean(f"{short_name(source)} as {short_name(dtype)}", matrix(source), 1, dtype=dtype)
        for source, dtype in [(bfloat16, float32), (float32, float64), (int8, float32)]
    ),
    Case("mean with no arguments", HITS, torch.mean, (matrix(),)),
    *(mean(f"dim={dim}", matrix(), dim, keepdim=dim == -2) for dim in (None, [], (), -2, (1, 0))),
    *(mean(f"0-d dim={dim}", Input(()), dim) for dim in (None, -1)),
    mean("fp16 whose sum overflows", matrix(float16, mean=1000.0), 1),
    mean("fp16 of more terms than fp16 can count", Input((70_001,), float16, mean=1.0), 0, edge=True),
    mean("bf16 past 256 terms", Input((16384, 16), bfloat16, mean=1.0), 0),
    mean("long fp64", Input((70_001,), float64), 0),
    mean("nan and inf", matrix(put=(((1, 1), NAN), ((2, 2), INF), ((2, 3), -INF), ((4, 2), INF))), 1),
    mean("pixels, channels_last", Input((6, 10, 7, 9), order=CHANNELS_LAST), (2, 3), keepdim=True, edge=True),
    mean("every second column", matrix(steps=(1, 2)), 1),
    mean("expanded", matrix(steps=(0, 1)), 0),
    mean("large everything", Input((4096, 4097), mean=0.1), None, gpu=True),
    mean("large columns", Input((4096, 4096), bfloat16), 0, gpu=True),
]

OPINFO = [OpInfo("mean", "mean.dim", (float32,))]

GRADIENTS = [Case("mean", ("mean.dim",), lambda x: x.mean(0), (leaf(3, 5, order=TRANSPOSED),))]

HUGE = [Case("mean rows", ("mean.dim",), lambda x: x.mean(1, dtype=torch.float32), HALVES)]

PLANNER_CALLS = [PlannerCall("mean of rows", lambda x, row: x.mean(1))]


def random_mean(rng):
    shape = random_shape(rng)
    dims = random_dims(rng, len(shape))
    return mean(f"over {dims}", random_input(rng, shape, rng.choice(FLOATS)), dims, keepdim=rng.random() < 0.5)


RANDOM = {random_mean: 3}


def mean_of_rows(x):
    return x.mean(-1)


BENCHMARKS = [Benchmark(f"mean {QUERIES} over [3]", "other", maker(QUERIES), mean_of_rows, HITS, QUERIES.nbytes)]


@each(
    [
        mean("dim too large", matrix(), 2),
        mean("dim repeated", matrix(), (1, -1)),
        mean("integers", matrix(torch.int32), 1),
        mean("bools", matrix(torch.bool), 1),
        mean("as integers", matrix(), 1, dtype=torch.int64),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([mean("of nothing", Input((0,)), None), mean("beside an empty dim", Input((3, 0, 5)), 2)])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


def test_complex_falls_back(device):
    check_declined(mean("complex", matrix(torch.complex64), 1), device, "complex dtype")


def test_each_call_divides_by_its_own_count(device):
    for width in (131, 133, 131):
        check(mean("rows", Input((37, width), mean=1.0), 1), device)
