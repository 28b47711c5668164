"""scatter, scatter_add, scatter_reduce and index_add."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64

from tests import launchers
from tests.benchmark.case import Benchmark, bf16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.base_op.indexing.indices import (
    below,
    check_out_of_bounds,
    clamped_offsets,
    is_out_of_bounds,
    random_elements,
    rows_benchmark,
)
from tests.verify.compare import Case, assert_identical, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import HALVES, HUGE_ROWS
from tests.verify.inputs import INF, NAN, TRANSPOSED, Input, leaf, listed, short_name
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_input

MATRIX, SOURCE = Input((37, 131)), Input((40, 140))
OVERLOADS = {"scatter": ".src", "scatter_reduce": ".two"}


def case(method, name, *args, options=None, **marks):
    """A call of the tensor's `method`."""
    variant = OVERLOADS.get(method.rstrip("_"), "")
    variant = ".value" if variant == ".src" and not isinstance(args[3], Input) else variant

    def call(x, *rest):
        return getattr(x, method)(*rest, **options or {})

    adds = "add" in method or any(arg in ("sum", "mean") for arg in args if isinstance(arg, str))
    return Case(f"{method} {name}", (method + variant,), call, args, atomics=adds, **marks)


def like(x, *shape):
    return Input(shape, x.dtype)


def rows(method, name, x, count, *rest, **marks):
    """`count` whole rows, through an index that is expanded if the method needs that."""
    size, *others = x.shape
    index = below(size, count) if "index" in method else below(size, count, *others, steps=(1, *[0] * len(others)))
    return case(method, name, x, 0, index, like(x, count, *others), *rest, **marks)


def clamped(name, x, **marks):
    make = clamped_offsets(x)
    return Case(f"scatter_add {name}", ("scatter_add",), added_along_rows, make, atomics=True, **marks)


def added_along_rows(x, offsets, source):
    return x.scatter_add(-1, offsets, source)


ALONE = {"include_self": False}
SPECIAL = [NAN, -NAN, INF, -INF, 0.0, -0.0, 1.5, -1.5]


def every_pair(reduce, dtype):
    """Each special value meets each other one, both from the tensor and from the source."""
    left, right = [value for value in SPECIAL for _ in SPECIAL], SPECIAL * len(SPECIAL)
    index, source = listed([*range(64), *range(64, 128), *range(64, 128)], int64), listed(right * 2 + left, dtype)
    x = listed(left + [-INF if reduce == "amax" else INF] * 64, dtype)
    return case("scatter_reduce_", f"{reduce} of special values in {short_name(dtype)}", x, 0, index, source, reduce)


CASES = [
    case("scatter", "from a larger source", MATRIX, 1, below(131, 30, 50, distinct=True), SOURCE, exact=True),
    case(
        "scatter_",
        "into a strided transpose",
        Input((37, 65), bfloat16, order=TRANSPOSED, steps=(2, 1)),
        -1,
        below(65, 37, 9, dtype=int32, distinct=True),
        Input((37, 9), bfloat16),
        exact=True,
        edge=True,
    ),
    *(
        case("scatter", f"{value} in {short_name(dtype)}", Input((9, 20), dtype), 1, below(20, 9, 3), value, exact=True)
        for dtype, value in ((bfloat16, 0.1), (int64, 2**60 + 1), (int8, -2.7), (torch.bool, 0.5), (float64, True))
    ),
    case("scatter_", "minus infinity", MATRIX, 0, below(37, 5, 131), -INF, exact=True),
    rows("scatter_add", "rows of four", Input((37, 4)), 600, edge=True),
    *(rows("scatter_add_", short_name(t), Input((9, 4, 8), t), 50) for t in (bfloat16, float64, int32, int64)),
    case("scatter_add_", "along the rows", MATRIX, 1, below(131, 30, 140), SOURCE),
    case("scatter_add", "all in one place", Input((3,), int64), 0, below(1, 700), Input((700,), int64)),
    case("scatter_add_", "an odd count of halves", Input((3, 5), float16), 1, below(5, 3, 40), Input((3, 40), float16)),
    case("scatter_add", "transposed", Input((37, 65), order=TRANSPOSED), 0, below(37, 40, 60), SOURCE),
    case("scatter_add", "0-d", Input(()), 0, below(1), Input(())),
    clamped("clamped offsets", fp32(8, 66, 66)),
    clamped("clamped offsets in bf16", bf16(25, 301, 301), gpu=True),
    case(
        "scatter_add", "a shared index", Input((9, 2, 70)), 2, below(70, 9, 2, 66, steps=(0, 1, 1)), Input((9, 2, 66))
    ),
    rows("scatter_add", "large", Input((100_000, 144)), 300_001, gpu=True),
    *(
        rows("scatter_reduce", f"{reduce} {options}", Input((37, 4)), 60, reduce, options=options)
        for reduce in ("sum", "mean", "amax", "amin")
        for options in ({}, ALONE)
    ),
    case("scatter_reduce_", "mean of a corner", MATRIX, 0, below(37, 40, 9, steps=(1, 0)), SOURCE, "mean"),
    rows("scatter_reduce_", "amax of bf16", Input((37, 5), bfloat16, pad=1), 60, "amax", options=ALONE, exact=True),
    rows("scatter_reduce", "amin of int64", Input((37, 5), int64), 60, "amin", options=ALONE),
    every_pair("amax", float32),
    every_pair("amin", float32),
    every_pair("amax", float64),
    rows("index_add", "rows", Input((37, 4, 8)), 50, options={"alpha": -0.75}),
    rows("index_add_", "odd rows of bf16", Input((37, 7), bfloat16, offset=8), 50, edge=True),
    rows("index_add_", "unaligned fp16", Input((37, 8), float16, offset=1), 50),
    rows("index_add_", "int32", Input((37,), int32), 50, options={"alpha": 3}),
    case("index_add", "columns", MATRIX, -1, below(131, 70, dtype=int32), Input((37, 70), order=TRANSPOSED)),
]

OPINFO = [
    OpInfo(name, overload, (float32,), skip_error=is_out_of_bounds, thinned=True)
    for name, overload in [("scatter_add", "scatter_add"), ("scatter_reduce amax", "scatter_reduce.two")]
]

GRADIENTS = [case("index_add", "", leaf(3, 5), 0, below(3, 2, distinct=True), leaf(2, 5))]

OFFSETS = {"index_add_": lambda offset: rows("index_add_", "", Input((9, 16), offset=offset), 20)}

HUGE = [
    Case(
        "index_add to the last row",
        ("index_add",),
        lambda x: x.index_add(0, torch.tensor([HUGE_ROWS - 1, 0], device=x.device), x[:2]),
        HALVES,
    )
]


def random_scatter(rng):
    shape, dim, index = random_elements(rng)
    dtype, reduce = rng.choice((float32, float64)), rng.choice(("sum", "mean", "amax"))
    x, source = random_input(rng, shape, dtype, expand=False), random_input(rng, index.shape, dtype)
    method = rng.choice(("scatter_reduce", "scatter_reduce_"))
    return case(method, "", x, dim, index, source, reduce, options=rng.choice(({}, ALONE)))


RANDOM = {random_scatter: 3}


def spread(index, source):
    return index[:, None].expand_as(source)


def added_rows(x, index, source):
    return x.scatter_add(0, spread(index, source), source)


def greatest_rows(x, index, source):
    return x.scatter_reduce(0, spread(index, source), source, "amax", include_self=False)


def filled_rows(x, index, source):
    return x.scatter(0, spread(index, source), 1.0)


def index_added(x, index, source):
    return x.index_add(0, index, source)


def add_benchmark(group, count, table):
    return rows_benchmark(group, "scatter_add", "scatter_add", added_rows, count, table)


def offsets_benchmark(group, x):
    name, moved = f"scatter_add {x} on the last dim, clamped offsets", 3 * x.nbytes + 8 * x.shape[-1] ** 2
    return Benchmark(name, group, clamped_offsets(x), added_along_rows, ("scatter_add",), moved)


BENCHMARKS = [
    add_benchmark("tail", 1_100_000, fp32(100_000, 256)),
    add_benchmark("tail", 8_000_000, fp32(100_000, 4)),
    offsets_benchmark("tail", bf16(288, 512, 512)),
    rows_benchmark("other", "index_add", "index_add", index_added, 65536, bf16(16384, 1024)),
    rows_benchmark("other", "scatter_reduce amax", "scatter_reduce.two", greatest_rows, 1_100_000, fp32(100_000, 4)),
    dataclasses.replace(
        rows_benchmark("other", "scatter of a number", "scatter.value", filled_rows, 4096, fp32(32768, 1024)),
        bytes_moved=2 * fp32(32768, 1024).nbytes,
    ),
]


def survey(rng):
    table, side = shapes.matrix(rng, 4096), rng.choice((77, 128, 200, 384))
    count = max(1, round(table.shape[0] * 2 ** rng.uniform(-2, 2)))
    return [
        rows_benchmark("", "index_add", "index_add", index_added, count, table),
        offsets_benchmark("", bf16(rng.randint(2, 200), side, side)),
    ]


def sweeps():
    from tests.verify.base_op.indexing import tiles

    wide, narrow, offsets = BENCHMARKS[:3]
    return [tiles.wide_row_sweep(wide), tiles.narrow_row_sweep(narrow, 4), tiles.shared_index_sweep(offsets)]


@pytest.mark.parametrize(
    ("benchmark_case", "form"), list(zip(BENCHMARKS, ["v4.f32", "v4.f32", "v2.bf16"], strict=False)), ids=lambda _: ""
)
def test_sums_are_added_in_vectors_on_sm_90(benchmark_case, form):
    from tests.plans import variants_of
    from tests.verify.ops.test_kernel_builds import SM_90
    from xpu_extension._compat.triton_jobs import compile_variant

    ptx = compile_variant(variants_of(benchmark_case.run, benchmark_case.make("meta"))[-1], SM_90).asm["ptx"]
    atomics = re.findall(r"\b(?:atom|red)\.\S+", ptx)
    assert atomics and all("relaxed" in atomic and atomic.endswith(form) for atomic in atomics), set(atomics)


@pytest.mark.parametrize("layout", [{}, {"steps": (1, 2)}], ids=["dense", "strided"])
def test_adding_halves_in_pairs_changes_no_neighbour(layout, block, device):
    """Small integers, whose sums are exact. The CPU is made to add as a GPU does."""
    from xpu_extension.ops.indexing import scatter

    x = Input((3, 41), float16, **layout).build(device).fill_(-0.0)
    index = below(41, 3, 35, put=(((2, 7), 40),)).build(device)
    source = below(5, 3, 35, dtype=float16).build(device) + 1
    expected = x.scatter_add(1, index, source)
    expected[expected == 0] = -0.0
    with (
        mock.patch.object(scatter, "_sums_halves", return_value=True) as asked,
        launchers.using(launchers.new_launcher("python", device.type)),
        block(strict=True),
    ):
        x.scatter_add_(1, index, source)
    assert asked.called
    assert_identical(x, expected)


@pytest.mark.usefixtures("each_launcher")
@each(
    [
        case("scatter", "a smaller source", MATRIX, 0, below(37, 5, 9), Input((5, 8))),
        case("scatter_", "a source of another dtype", MATRIX, 0, below(37, 5, 9), Input((5, 9), float16)),
        case("scatter_", "a number that overflows", Input((3, 3), int8), 0, below(3, 1, 3), 300),
        case("scatter_add_", "an index that is too wide", MATRIX, 0, below(37, 5, 132), SOURCE),
        case("scatter_add_", "an expanded tensor", Input((37, 9), steps=(0, 1)), 0, below(37, 5, 9), SOURCE),
        case("scatter_reduce", "an unknown reduction", MATRIX, 0, below(37, 5, 9), SOURCE, "median"),
        case("index_add_", "too few indices", MATRIX, 0, below(37, 5), Input((6, 131))),
        case("index_add", "narrower rows", MATRIX, 0, below(37, 5), Input((5, 1))),
        Case("into its source", ("scatter_add_",), lambda x, i: x.scatter_add_(0, i, x), (MATRIX, below(37, 37, 131))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "unsupported reduction": rows("scatter_reduce", "prod", Input((9, 4), int64), 20, "prod"),
    "native is faster": rows("scatter_reduce_", "a few halves", Input((90, 4), bfloat16), 2, "amax"),
    "unsupported dtype": rows("scatter_add", "int8", Input((9, 4), int8), 20),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_falls_back_even_when_strict(reason, device):
    check_declined(DECLINED[reason], device, reason, strict=True)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@each([rows(method, "", Input((9, 4)), 50) for method in ("scatter_", "scatter_add_", "index_add_")])
def test_deterministic_mode_leaves_racing_writes_to_pytorch(case, device):
    from xpu_extension._runtime.refusal import DETERMINISTIC

    check_declined(case, device, DETERMINISTIC, strict=True)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_keeps_sums_of_integers(device):
    check(rows("scatter_add_", "", Input((9, 4), int64), 50), device)


@each(
    [
        case("scatter_", "negative", MATRIX, 1, below(131, 37, 3, put=(((36, 2), -1),)), 1.0),
        case("scatter_add_", "past the end", MATRIX, 1, below(131, 37, 3, put=(((36, 2), 131),)), SOURCE),
        case("scatter_reduce_", "past 32 bits", MATRIX, 0, below(37, 2, 3, put=(((1, 2), 2**32),)), SOURCE, "amax"),
        case("index_add_", "past the end", MATRIX, 0, listed([0, 37], int64), Input((2, 131))),
    ]
)
def test_an_index_out_of_bounds_raises_on_the_cpu(case, block):
    check_out_of_bounds(case, block)
