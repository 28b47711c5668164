"""gather, index_select and x[indices]."""

import pytest
import torch
from torch import bfloat16, complex64, float32, float64, int8, int32

from tests.benchmark.case import Benchmark, bf16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.base_op.indexing.indices import (
    below,
    check_out_of_bounds,
    clamped_offsets,
    is_out_of_bounds,
    random_elements,
    random_subscript,
    rows_benchmark,
    without_source,
)
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.fresh_process import run_in_fresh_process
from tests.verify.huge_inputs import BYTES, HUGE_ROWS, HUGE_WIDTH
from tests.verify.inputs import CHANNELS_LAST, TRANSPOSED, Input, leaf, listed, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_input

MATRIX, BLOCK = Input((37, 131)), Input((5, 6, 7, 8))


def gather(name, x, dim, index, **marks):
    return Case(f"gather {name}", ("gather",), torch.gather, (x, dim, index), exact=True, **marks)


def select(name, x, dim, index, **marks):
    return Case(f"index_select {name}", ("index_select",), torch.index_select, (x, dim, index), exact=True, **marks)


def subscripted(x, *indices):
    return torch.ops.aten.index(x, indices)


def index(name, x, *indices, **marks):
    return Case(f"index {name}", ("index.Tensor",), subscripted, (x, *indices), exact=True, **marks)


CASES = [
    gather("along the rows", MATRIX, -1, below(131, 37, 50), edge=True),
    gather("a smaller index", MATRIX, 0, below(37, 41, 100, dtype=int32)),
    gather("one of each row", Input((37, 131), bfloat16), 1, below(131, 37, 1)),
    gather("whole rows", Input((37, 4, 8)), 0, below(37, 50, 4, 8, steps=(1, 0, 0))),
    gather("an index shared by a batch", Input((9, 3, 70), bfloat16), 2, below(70, 9, 3, 66, steps=(0, 1, 1))),
    gather("transposed", Input((37, 131), order=TRANSPOSED), 1, below(131, 37, 9, order=TRANSPOSED)),
    gather("0-d", Input(()), 0, below(1)),
    gather("large", Input((48, 300, 512), bfloat16), 2, below(512, 48, 300, 512, steps=(0, 1, 1)), gpu=True),
    select("rows", Input((37, 64), bfloat16), 0, below(37, 70), edge=True),
    select("odd rows", MATRIX, 0, below(37, 20, dtype=int32, steps=(2,))),
    *(select(short_name(dtype), Input((37, 4), dtype), 0, below(37, 600)) for dtype in (float64, int8, torch.bool)),
    select("columns", MATRIX, -1, below(131, 70)),
    select("a middle dimension", Input((2, 10, 7, 9), order=CHANNELS_LAST), 2, below(7, 11)),
    select("by a 0-d index", MATRIX, 1, below(131)),
    select("a table that outgrows the cache", Input((1700, 128)), 0, below(1700, 5100)),
    select("large", Input((100_000, 136)), 0, below(100_000, 300_001), gpu=True),
    index("rows", MATRIX, below(37, 5, 4, negative=True), edge=True),
    index("elements", MATRIX, below(37, 9, 1, negative=True), below(131, 11, dtype=int32, negative=True)),
    index("adjacent", BLOCK, None, below(6, 3, 2), below(7, 2)),
    index("not adjacent", BLOCK, None, below(6, 3, 2), None, below(8, 3, 1)),
    index("channels_last", Input((5, 6, 7, 8), order=CHANNELS_LAST), below(5, 9)),
    index("by a transposed index", MATRIX, below(37, 5, 4, order=TRANSPOSED)),
    index("by indices that lie differently", MATRIX, below(37, 5, 4, order=TRANSPOSED), below(131, 4)),
]

OPINFO = [
    OpInfo("gather", "gather", (float32,), exact=True, skip_error=is_out_of_bounds),
    OpInfo("index_select", "index_select", (float32,), exact=True, errors_reach=False),
]

GRADIENTS = [
    Case("gather", ("gather", "scatter_add_"), torch.gather, (leaf(3, 5), 1, below(5, 3, 2, distinct=True))),
    Case("index", ("index.Tensor", "_index_put_impl_"), subscripted, (leaf(3, 5), below(3, 4))),
]

OFFSETS = {"index_select": lambda offset: select("", Input((9, 16), offset=offset), 0, below(9, 20, offset=offset))}


def ends(x):
    return torch.tensor([HUGE_ROWS - 1, 0], device=x.device)


HUGE = [
    Case("index_select of the last row", ("index_select",), lambda x: x.index_select(0, ends(x)), BYTES),
    Case(
        "gather of every element",
        ("gather",),
        lambda x: x.gather(1, torch.arange(HUGE_WIDTH - 1, -1, -1, device=x.device).expand_as(x)),
        BYTES,
    ),
]

PLANNER_CALLS = [
    PlannerCall("index_select of rows", lambda x, row: x.index_select(0, x.new_empty(len(x), dtype=torch.int64)))
]


def random_gather(rng):
    shape, dim, chosen = random_elements(rng)
    return gather("", random_input(rng, shape, rng.choice((float32, bfloat16))), dim, chosen)


def random_index(rng):
    shape, indices = random_subscript(rng)
    return index("", random_input(rng, shape, rng.choice((float32, bfloat16))), *indices)


RANDOM = {random_gather: 3, random_index: 6}


def test_small_calls_share_a_kernel_whatever_their_sizes_and_alignment():
    from tests.plans import variants_of

    table, index = torch.empty(5000, device="meta"), torch.empty(5000, dtype=torch.int64, device="meta")
    calls = [
        (table[start : start + count], index[start : start + count]) for start in (0, 1) for count in (1, 48, 4241)
    ]
    assert len({variant for call in calls for variant in variants_of(lambda x, rows: x[rows], call)}) == 1


def selected_rows(x, rows):
    return x.index_select(0, rows)


def gathered(x, offsets):
    return x.gather(-1, offsets)


def select_benchmark(group, count, table):
    return rows_benchmark(group, "index_select", "index_select", selected_rows, count, table, reads=True)


def offsets_benchmark(group, x):
    name, moved = f"gather {x} on the last dim, clamped offsets", 2 * x.nbytes + 8 * x.shape[-1] ** 2
    return Benchmark(name, group, without_source(clamped_offsets(x)), gathered, ("gather",), moved)


BENCHMARKS = [
    select_benchmark("tail", 1_100_000, fp32(100_000, 256)),
    select_benchmark("tail", 8_000_000, fp32(100_000, 4)),
    offsets_benchmark("tail", bf16(288, 512, 512)),
    rows_benchmark("other", "index", "index.Tensor", subscripted, 32768, bf16(32768, 1024), reads=True),
]


def survey(rng):
    table, side = shapes.matrix(rng, 4096), rng.choice((77, 128, 200, 384))
    return [
        select_benchmark("", max(1, round(table.shape[0] * 2 ** rng.uniform(-2, 2))), table),
        offsets_benchmark("", bf16(rng.randint(2, 200), side, side)),
    ]


def sweeps():
    from tests.verify.base_op.indexing import tiles

    wide, narrow, offsets = BENCHMARKS[:3]
    return [tiles.wide_row_sweep(wide), tiles.narrow_row_sweep(narrow, 4), tiles.shared_index_sweep(offsets)]


@each(
    [
        gather("an index of another rank", MATRIX, 0, below(37, 5)),
        gather("an index that is too wide", MATRIX, 0, below(37, 5, 132)),
        gather("a dim past the last", MATRIX, 2, below(37, 5, 5)),
        gather("a float index", MATRIX, 0, below(37, 5, 5, dtype=float32)),
        select("by a matrix", MATRIX, 0, below(37, 5, 5)),
        select("two of a 0-d tensor", Input(()), 0, below(1, 2)),
        index("too many", MATRIX, below(3, 2), below(3, 2), below(3, 2)),
        index("that do not broadcast", MATRIX, below(3, 2), below(3, 3)),
        index("int8", MATRIX, below(3, 2, dtype=int8)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "a mask as an index": index("by a mask", MATRIX, Input((37,), torch.bool)),
    "complex dtype": select("complex", Input((5, 3), complex64), 0, below(5, 4)),
    "empty tensor": select("nothing", MATRIX, 0, below(37, 0)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_falls_back_even_when_strict(reason, device):
    check_declined(DECLINED[reason], device, reason, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (4,)], ids=str)
def test_an_index_on_the_cpu_is_left_to_pytorch(shape, device):
    case = index("", MATRIX, below(37, *shape, on_cpu=True))
    check_declined(case, device, "tensors on different devices", strict=True)


@each(
    [
        gather("past the end", MATRIX, 1, below(131, 37, 3, put=(((5, 1), 131),))),
        gather("negative", MATRIX, 1, below(131, 37, 3, put=(((5, 1), -1),))),
        select("past 32 bits", MATRIX, 0, listed([0, 2**32], torch.int64)),
        select("negative", MATRIX, 0, listed([0, -1], torch.int64)),
        index("before the start", MATRIX, None, listed([0, -132], torch.int64)),
    ]
)
def test_an_index_out_of_bounds_raises_on_the_cpu(case, block):
    check_out_of_bounds(case, block)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "bad"), [("x.index_select(0, index)", -1), ("x[index]", 2**32), ("x.index_add_(0, index, x + 1)", 3)]
)
def test_an_index_out_of_bounds_trips_an_assert_on_the_gpu(call, bad):
    def script(call, bad):
        import os

        import pytest
        import torch

        from xpu_extension import use_open_triton

        names = {"x": torch.randn(3, 8, device="cuda"), "index": torch.tensor([0, 2, 1], device="cuda")}
        with use_open_triton(strict=True) as report:
            assert eval(call, names).isfinite().all()
            assert any(name.startswith("index") for name in report.hits)
            names["index"][1] = bad
            with pytest.raises(RuntimeError, match="device-side assert"):
                eval(call, names)
                torch.cuda.synchronize()
        os._exit(0)  # the assert has left nothing that could be shut down in order

    run_in_fresh_process(script, call, bad)
