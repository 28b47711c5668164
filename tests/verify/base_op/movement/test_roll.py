"""roll, along dimensions or flattened."""

import pytest
import torch
from torch import bfloat16, complex64, float32, float64, int8

from tests.benchmark.case import QUERIES, Benchmark, Operand, bf16, maker, with_constants
from tests.benchmark.tuning import shapes
from tests.verify.base_op.movement.test_copy import WORDS, check_nan_bits
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES, HUGE_WIDTH
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, TRANSPOSED, Input, leaf, short_name, vector
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_input, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

HITS = ("roll",)
MATRIX = Input((37, 131))


def roll(name, x, shifts, dims=(), **marks):
    return Case(f"roll {name}", HITS, torch.roll, (x, shifts, dims), exact=True, **marks)


SHIFTS = [
    *(
        roll(f"columns by {shift}", MATRIX, shift, 1, edge=shift == 1)
        for shift in (0, 1, -1, 130, 131, -400, 2**40 + 3)
    ),
    *(roll(short_name(dtype), Input((37, 131), dtype), 5, -1) for dtype in (float64, int8, torch.bool)),
    *(roll(f"aligned columns by {shift}", Input((37, 64), bfloat16), shift, 1) for shift in (8, 3)),
    roll("rows", MATRIX, 5, 0),
    roll("both dims", MATRIX, (5, -7), (-1, 0)),
    roll("a repeated dim", MATRIX, (5, 2, 130), (1, 0, -1)),
    roll("shifts that cancel", MATRIX, (5, -5), (1, 1)),
    roll("shifted windows", Input((2, 14, 14, 24), bfloat16), (-3, -3), (1, 2), edge=True),
    roll("every dim", Input((4, 5, 6, 7)), (1, 2, 3, 4), (0, 1, 2, 3)),
    roll("a dim of one", Input((37, 1, 131)), (3, 4), (1, 2)),
    roll("flattened", MATRIX, 200),
    roll("0-d", Input(()), 3),
]

LAYOUTS = [
    roll("transposed", Input((67, 131), order=TRANSPOSED), (5, 7), (0, 1), edge=True),
    roll("flattened transpose", Input((67, 131), order=TRANSPOSED), -200),
    roll("every second column", Input((37, 65), steps=(1, 2), offset=1), 5, 1),
    roll("flattened padded rows", Input((37, 64), bfloat16, pad=8), 8),
    roll("expanded", Input((37, 65), steps=(0, 1)), (3, 5), (0, 1)),
    roll("channels_last", Input((2, 10, 7, 9), order=CHANNELS_LAST), (2, 3), (2, 3)),
    roll("channels_last by nothing", Input((2, 10, 7, 9), order=CHANNELS_LAST), 0, 1),
    roll("large shifted windows", Input((32, 56, 56, 96), bfloat16), (-3, -3), (1, 2), gpu=True),
    roll("large and odd", Input((4001, 4099)), 1, 1, gpu=True),
]

CASES = SHIFTS + LAYOUTS

OPINFO = [OpInfo("roll", "roll", (float32,), exact=True)]

GRADIENTS = [Case("roll", ("roll",), lambda x: x.roll(2, 1), (leaf(3, 5),))]

HUGE = [
    Case("roll of rows and columns", ("roll",), lambda x: x.roll((3, -16), (0, 1)), BYTES),
    Case("roll flattened", ("roll",), lambda x: x.roll(HUGE_WIDTH), BYTES),
]

PLANNER_CALLS = [PlannerCall("roll of rows", lambda x, row: x.roll(3, 0))]


def random_roll(rng):
    shape = random_shape(rng, min_rank=1)
    dims = rng.choices(range(-len(shape), len(shape)), k=rng.randint(0, 3))
    shifts = rng.choices((0, 1, -1, 3, 8, -16, 1000), k=max(1, len(dims)))
    return roll("", random_input(rng, shape, rng.choice(FLOATS + INTEGERS)), shifts, dims)


RANDOM = {random_roll: 2}


def rolled(x, shifts, dims):
    return x.roll(shifts, dims)


def roll_benchmark(group: str, x: Operand, shifts: tuple, dims: tuple) -> Benchmark:
    return Benchmark(
        f"roll {x} by {shifts} on {dims}",
        group,
        with_constants(maker(x), shifts, dims),
        rolled,
        ("roll",),
        2 * x.nbytes,
    )


BENCHMARKS = [
    roll_benchmark("model_ops", QUERIES, (-3, -3), (1, 2)),
    roll_benchmark("other", bf16(16384, 4096), (1,), (1,)),
]


def survey(rng):
    return [roll_benchmark("", shapes.block(rng), (rng.randint(1, 9),), (rng.randrange(3),))]


def sweeps():
    from tests.benchmark.tuning import candidates

    return map(candidates.slice_sweep, BENCHMARKS)


@each([roll("columns", MATRIX, 1, 1)])
@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_every_bit_of_a_nan_is_kept(dtype, case, block, device):
    check_nan_bits(case, dtype, block, device)


@each(
    [
        roll("no shifts", MATRIX, ()),
        roll("more shifts than dims", MATRIX, (1, 2), 0),
        roll("more dims than shifts", MATRIX, 1, (0, 1)),
        roll("two shifts and no dims", MATRIX, (1, 2)),
        roll("a dim past the last", MATRIX, 1, 2),
        roll("a dim of a 0-d tensor", Input(()), 1, 0),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "empty tensor": [roll("empty", Input((3, 0)), 1, 0)],
    "complex dtype": [roll("complex", vector(complex64), 1, 0)],
}
REASONS = {case.name: reason for reason, cases in DECLINED.items() for case in cases}


@each([case for cases in DECLINED.values() for case in cases])
def test_falls_back_even_when_strict(case, device):
    check_declined(case, device, REASONS[case.name], strict=True)


def test_lists_that_differ_do_not_share_a_plan(device):
    for shifts, dims in [((1,), (1,)), ((2,), (1,)), ((1,), (0,)), ((1, 1), (0, 1)), ((1,), ())]:
        check(roll("", MATRIX, shifts, dims), device)
