"""cat, and stack, which calls it."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int64, uint8

from tests.benchmark.case import QUERIES, Benchmark, Operand, bf16, fp32, maker
from tests.benchmark.tuning import shapes
from tests.verify.base_op.movement.test_copy import FP8, WORDS, check_nan_bits
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES, HUGE_ROWS
from tests.verify.inputs import CHANNELS_LAST, TRANSPOSED, Input, leaf, short_name, vector
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_dtypes, random_layout, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

HITS = ("cat",)
LEGACY_EMPTY = Input((0,))


def cat(name, dim, *inputs, join=torch.cat, **marks):
    return Case(f"{join.__name__} {name}", HITS, lambda *inputs: join(inputs, dim), inputs, exact=True, **marks)


def cat_within(name, dim, x, select, **marks):
    """cat of the views of one tensor that `select` returns."""
    return Case(f"cat {name}", HITS, lambda x: torch.cat(select(x), dim), (x,), exact=True, **marks)


def columns(*widths, dtype=float32, **options):
    return [Input((37, width), dtype, **options) for width in widths]


def image(channels, size=(7, 9), order=CHANNELS_LAST, **options):
    return Input((2, channels, *size), order=order, **options)


def swapped_halves(x):
    return x.chunk(2, -1)[::-1]


TYPES = [
    *(cat(short_name(dtype), 1, *columns(33, 70, dtype=dtype)) for dtype in (float32, bfloat16, float64, torch.bool)),
    *(
        cat(f"{short_name(a)} and {short_name(b)}", 1, *columns(33, dtype=a), *columns(70, dtype=b))
        for a, b in [(float16, bfloat16), (int64, bfloat16), (uint8, int8), (torch.bool, int64)]
    ),
    cat("promoted by an empty piece", 1, *columns(33, dtype=bfloat16), Input((37, 0))),
    cat("promoted by a legacy empty piece", 1, LEGACY_EMPTY, *columns(33, dtype=bfloat16)),
]

INPUTS = [
    cat("one piece", 0, Input((37, 33))),
    cat("vectors", 0, Input((1031,)), Input((1,)), Input((4097,)), edge=True),
    cat("rows", -2, Input((5, 64), bfloat16), Input((37, 64), bfloat16)),
    cat("a cache and one token", 2, Input((2, 3, 17, 16), bfloat16), Input((2, 3, 1, 16), bfloat16)),
    cat("aligned pieces after an odd one", 1, *columns(3, 64, 64, dtype=bfloat16), edge=True),
    cat("aligned pieces before an odd one", 1, *columns(64, 64, 3, dtype=bfloat16)),
    cat("five pieces", 1, *columns(3, 33, 5, 70, 9)),
    cat("eight pieces", 1, *columns(3, 33, 5, 70, 9, 7, 131, 11)),
    cat("empty pieces", 1, *columns(0, 33, 0, 70, 0)),
    cat("legacy empty pieces", -1, LEGACY_EMPTY, *columns(33), LEGACY_EMPTY, *columns(70)),
    cat_within("one tensor twice", 1, Input((37, 33)), lambda x: (x, x)),
    cat_within("swapped halves", -1, Input((2, 3, 17, 32), bfloat16, order=(0, 2, 1, 3)), swapped_halves),
    cat("first", 0, *columns(33, 33), join=torch.stack),
    cat("last", -1, *columns(33, 33), join=torch.stack, edge=True),
    cat("of 0-d tensors", 0, *[Input(())] * 3, join=torch.stack),
]

LAYOUTS = [
    cat("misaligned", 1, *columns(64, dtype=bfloat16, offset=1), *columns(64, dtype=bfloat16, pad=3), edge=True),
    cat("strided and expanded", 1, *columns(33, steps=(2, 3)), *columns(70, steps=(0, 1)), *columns(5, steps=(1, 0))),
    cat("one piece transposed", 1, *columns(33), *columns(131, order=TRANSPOSED), edge=True),
    cat("all transposed", 0, *columns(131, 131, order=TRANSPOSED)),
    cat("a class token", 1, Input((3, 1, 48), steps=(0, 1, 1)), Input((3, 49, 48), order=(0, 2, 1))),
    cat("channels_last", 1, image(10), image(3)),
    cat("channels_last along the height", 2, image(10), image(10)),
    cat("channels_last and contiguous", 1, image(10), image(3, order=None)),
    cat("channels_last with gaps", 1, image(10, pad=2), image(3)),
    cat("channels_last and one channel", 1, image(10), image(1)),
    cat("channels_last of one pixel", 1, image(10, (1, 1)), image(3, (1, 1))),
    cat("channels_last and an empty piece", 1, image(10), image(0), image(3)),
    cat("channels_last and a legacy empty piece", 1, image(10), LEGACY_EMPTY, image(3)),
    cat("channels_last_3d", 1, *(image(channels, (3, 4, 5), (0, 2, 3, 4, 1)) for channels in (10, 3))),
]

LARGE = [
    cat_within("large swapped halves", -1, Input((4, 1024, 32, 128), bfloat16), swapped_halves, gpu=True),
    cat("large channels_last", 1, *(Input((16, c, 56, 56), float16, order=CHANNELS_LAST) for c in (256, 32)), gpu=True),
]

CASES = TYPES + INPUTS + LAYOUTS + LARGE

OPINFO = [
    # Some errors are about `out` being one of the inputs, which it no longer is in a copy of the arguments.
    OpInfo("cat", "cat", (float32,), exact=True, empty_if=all, skip_error=lambda sample: "out" in sample.kwargs),
    OpInfo("stack", "cat", (float32,), exact=True, empty_if=all),
]

GRADIENTS = [Case("cat", ("cat",), lambda a, b: torch.cat([a, b, a], 1), (leaf(3, 5), leaf(3, 2)))]

HUGE = [
    Case("cat of swapped halves", ("cat",), lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), BYTES),
    Case(
        "cat with only the output huge",
        ("cat",),
        lambda x: torch.cat([x[: HUGE_ROWS // 2], x[HUGE_ROWS // 2 :]]),
        BYTES,
    ),
]

OFFSETS = {"cat": lambda offset: cat("", 1, Input((37, 768), bfloat16), Input((37, 768), bfloat16, offset=offset))}

PLANNER_CALLS = [
    PlannerCall("cat of a row", lambda x, row: torch.cat([x, row[None]])),
    PlannerCall("cat of columns", lambda x, row: torch.cat([x, x], 1)),
]


def random_cat(rng):
    shape = random_shape(rng, min_rank=1)
    dim, dtypes = rng.randrange(len(shape)), random_dtypes(rng)[: rng.choice((1, 1, 2))]
    sizes = [shape[dim], *rng.choices((0, 1, 2, 8, shape[dim]), k=rng.randint(0, 4))]
    # Only inputs that agree on a memory format hand it to the result.
    shared = random_layout(rng, len(shape)) if rng.random() < 0.5 else None
    inputs = [
        Input((*shape[:dim], size, *shape[dim + 1 :]), rng.choice(dtypes), **shared or random_layout(rng, len(shape)))
        for size in rng.sample(sizes, len(sizes))
    ]
    return cat(f"along {dim}", dim - rng.choice((0, len(shape))), *inputs)


RANDOM = {random_cat: 2}


def swap_halves(x):
    return torch.cat(x.chunk(2, -1)[::-1], -1)


def stack(*tensors):
    return torch.stack(tensors)


def swap_benchmark(group: str, x: Operand) -> Benchmark:
    return Benchmark(f"cat swapped halves of {x}", group, maker(x), swap_halves, ("cat",), 2 * x.nbytes)


def stack_benchmark(group: str, x: Operand, count: int) -> Benchmark:
    return Benchmark(f"stack {count} of {x}", group, maker(*[x] * count), stack, ("cat",), 2 * count * x.nbytes)


BENCHMARKS = [
    swap_benchmark("model_ops", QUERIES),
    stack_benchmark("other", bf16(128, 197, 12, 64, layout=(0, 2, 1, 3)), 3),
    stack_benchmark("other", fp32(2048, 2049), 8),
]


def survey(rng):
    return [stack_benchmark("", shapes.matrix(rng), rng.randint(2, 8)), swap_benchmark("", shapes.matrix(rng, 1024))]


def sweeps():
    from tests.benchmark.tuning import candidates

    return map(candidates.slice_sweep, BENCHMARKS)


@each([cat("columns", 1, *columns(33, 70))])
@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_every_bit_of_a_nan_is_kept(dtype, case, block, device):
    check_nan_bits(case, dtype, block, device)


@each(
    [
        cat("sizes that differ", 0, *columns(33, 70)),
        cat("ranks that differ", 0, Input((3, 4)), Input((4,))),
        cat("an empty piece of the wrong size", 1, Input((3, 4)), Input((2, 0))),
        cat("0-d pieces", 0, Input(()), Input(())),
        cat("a dim past the last", 2, *columns(33, 33)),
        cat("a dim before the first", -3, *columns(33, 33)),
        cat("a CPU piece", 0, vector(), vector(on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "empty tensor": [cat("empty pieces", 1, *columns(0, 0)), cat("legacy empty pieces", 0, LEGACY_EMPTY, LEGACY_EMPTY)],
    "complex dtype": [cat("complex and real", 0, vector(complex64), vector())],
    "unsupported dtype": [cat("fp8", 0, vector(FP8), vector(FP8))],
    "native is faster": [
        cat("nine small pieces", 1, *columns(*range(1, 10))),
        cat("slivers", 1, Input((2**18, 3)), Input((2**18, 2))),
    ],
}
REASONS = {case.name: reason for reason, cases in DECLINED.items() for case in cases}


@each([case for cases in DECLINED.values() for case in cases])
def test_falls_back_even_when_strict(case, device):
    check_declined(case, device, REASONS[case.name], strict=True)


def test_lists_that_differ_do_not_share_a_plan(device):
    for widths in [(33, 70), (70, 33), (33, 70, 33), (33,), (33, 70)]:
        check(cat("columns", 1, *columns(*widths)), device)
