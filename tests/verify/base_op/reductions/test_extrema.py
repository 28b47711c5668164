"""amax, amin, max, min, argmax, argmin, any and all. Sum's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import HIDDEN, bf16
from tests.benchmark.tuning import shapes
from tests.verify.base_op.reductions.calls import on_every_path, reduction, reduction_benchmark, with_lines
from tests.verify.compare import Case, assert_identical, check_declined, check_rejected, each
from tests.verify.huge_inputs import HALVES
from tests.verify.inputs import FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, matrix, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_input, random_shape

EVERY = slice(None)


def awkward(length, dim, dtype=float32):
    """Among them ties and NaNs that lie in different lanes, steps and splits."""
    last, middle = length - 1, length // 2
    lines = [
        [(EVERY, -INF)],
        [(EVERY, INF)],
        [(EVERY, NAN)],
        [(last, NAN), (1, INF), (2, -INF)],
        [(middle + 1, NAN), (last, NAN), (middle, NAN)],
        [(last, 9.0), (middle, 9.0), (5, -9.0), (middle + 3, -9.0)],
        [(0, 9.0), (middle, 9.0), (last, -9.0)],
        [(EVERY, -1.0), (3, -0.0), (middle, 0.0)],
        [(EVERY, 1.0), (3, 0.0), (middle, -0.0)],
        [(EVERY, 1.0), (3, -0.0), (middle, 0.0)],
    ]
    return with_lines(lines, length, dim, dtype)


AWKWARD = [(awkward(131, 1), 1), (awkward(20_011, 1), 1), (awkward(8200, 0, bfloat16), 0)]


def sparse(dtype, common, rare):
    """Half of its rows and most of its columns hold nothing but the `common` value."""
    return matrix(dtype, put=((EVERY, common), ((slice(0, None, 2), 130), rare), ((1, 0), rare)))


EXTREMES = [
    *on_every_path("amax", bfloat16, "below zero", {"exact": True}, mean=-9.0),
    *on_every_path("max.dim", bfloat16, "below zero", {"exact": True}, mean=-9.0),
    *(case for case in on_every_path("argmin", int8) if not case.gpu),
    *(reduction(op, f"awkward {x.shape}", x, dim) for op in ("amax", "amin", "argmax") for x, dim in AWKWARD),
    *(reduction("min.dim", short_name(dtype), matrix(dtype), -1, True) for dtype in (float16, float64, *INTEGERS)),
    *(reduction("amin", short_name(dtype), matrix(dtype), 0) for dtype in (int64, uint8, torch.bool)),
    *(
        reduction(op, f"of {value} alone", matrix(int32, put=((EVERY, value),)), 1)
        for op, value in [("max.dim", -(2**31)), ("min.dim", 2**31 - 1)]
    ),
    *(reduction(op, "of everything", Input((200, 201))) for op in ("max", "min", "amax", "argmax")),
    *(reduction(op, "0-d", Input(()), -1) for op in ("amin", "max.dim", "argmax")),
    reduction("amax", "over two dims", Input((5, 6, 7)), (0, -1), True),
    reduction("argmax", "of everything, keepdim", matrix(int8), None, True),
    reduction("argmax", "of everything, transposed", matrix(int8, order=TRANSPOSED)),
    reduction("argmin", "expanded", matrix(steps=(1, 0)), 1),
    reduction("argmax", "vocabulary rows", Input((8, 151_936), bfloat16), -1, gpu=True),
]

TRUTHS = [
    *(
        reduction(f"{op}.dim", f"{short_name(dtype)} over {dim}", sparse(dtype, *values), dim)
        for dtype, truth, dim in [(torch.bool, 1, 0), (torch.bool, 1, 1), (uint8, 2, 1), (int64, 2**32, 1)]
        for op, values in [("any", (0, truth)), ("all", (truth, 0))]
    ),
    *(reduction("any.dim", f"of {value}", sparse(float32, -0.0, value), 1) for value in (NAN, 1e-42)),
    *(
        reduction(op, f"long, ending in {last}", Input((80_003,), torch.bool, put=((EVERY, op == "all"), (-1, last))))
        for op in ("any", "all")
        for last in (False, True)
    ),
    *(reduction("any.dims", f"dim={dims}", sparse(float32, 0, 1), dim=dims) for dims in [(), (0, 1), (-1,)]),
    reduction("all.dims", "keepdim", sparse(float32, 1, 0), dim=(0,), keepdim=True),
]

CASES = EXTREMES + TRUTHS

OPINFO = [
    OpInfo("amax", "amax", (float32,), thinned=True),
    OpInfo("argmin", "argmin", (float32,), thinned=True),
    OpInfo("max reduction_with_dim", "max.dim", (float32,)),
]

GRADIENTS = [
    Case("amax", ("amax",), lambda x: x.amax(0), (leaf(3, 5),)),
    Case("min", ("min.dim",), lambda x: x.min(1).values, (leaf(3, 5),)),
]


def position_of_the_last(x):
    x[-1, -1] = 2
    return x.argmax()


HUGE = [
    Case("argmax rows", ("argmax",), lambda x: x.argmax(1), HALVES),
    Case("argmax past 32 bits", ("argmax",), position_of_the_last, HALVES),
]

PLANNER_CALLS = [PlannerCall("argmax of rows", lambda x, row: x.argmax(1), scratch=True)]


def random_extreme(rng):
    shape = random_shape(rng, min_rank=1)
    x, dim = random_input(rng, shape, rng.choice(FLOATS + INTEGERS)), rng.randrange(len(shape))
    return reduction(rng.choice(["max.dim", "min.dim", "amax", "any.dim"]), f"over {dim}", x, dim, rng.random() < 0.5)


RANDOM = {random_extreme: 6}


def amax(x, dim):
    return x.amax(dim)


def argmax(x, dim):
    return x.argmax(dim)


def any_(x, dim):
    return x.any(dim)


BENCHMARKS = [
    reduction_benchmark("tail", "amax", amax, HIDDEN, 0),
    reduction_benchmark("tail", "argmax", argmax, HIDDEN, 1, 8),
    reduction_benchmark("other", "argmax", argmax, bf16(64, 151936), 1, 8),
]


def survey(rng):
    return [
        reduction_benchmark("", "amax", amax, shapes.block(rng), rng.randrange(3)),
        reduction_benchmark("", "argmax", argmax, shapes.block(rng), rng.randrange(3), 8),
        reduction_benchmark("", "argmax", argmax, shapes.matrix(rng), 1, 8),
        reduction_benchmark("", "any.dim", any_, shapes.matrix(rng), rng.randrange(2), 1),
    ]


def sweeps():
    from tests.benchmark.tuning import candidates

    yield candidates.subtiled_columns_sweep(BENCHMARKS[0])
    yield candidates.subtiled_rows_sweep(BENCHMARKS[1])


@each([reduction(op, f"awkward {x.shape}", x, dim) for op in ("max.dim", "min.dim") for x, dim in AWKWARD])
def test_the_value_is_the_element_at_the_first_position(case, block, device):
    """To the sign of a zero."""
    x, kwargs = case.build(device)
    with block(strict=True) as report:
        values, indices = case.call(x, kwargs)
    assert report.hits[case.hits[0]] == 1
    dim = 0 if x.shape[0] > x.shape[1] else 1
    assert torch.equal(indices, case.call(x, kwargs)[1])
    assert_identical(values, x.gather(dim, indices.unsqueeze(dim)).squeeze(dim))


@each(
    [
        *(reduction(op, "dim too large", matrix(), 2) for op in ("amax", "max.dim", "argmin", "any.dim")),
        *(reduction(op, "dim repeated", matrix(), (1, -1)) for op in ("amin", "all.dims")),
        reduction("argmax", "bool", matrix(torch.bool), 1),
        reduction("amax", "complex", matrix(torch.complex64), 1),
        reduction("max", "of nothing", Input((0,))),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_empty_tensors_fall_back_even_when_strict(device):
    check_declined(reduction("all", "of nothing", Input((0,))), device, "empty tensor", strict=True)


def test_a_position_in_a_large_transposed_tensor_is_left_to_pytorch(device):
    case = reduction("argmax", "transposed", Input((600, 500), order=TRANSPOSED))
    check_declined(case, device, "native is faster", strict=True)
