"""x[indices] = values, and its accumulating form."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64

from tests.benchmark.case import fp32
from tests.verify.base_op.indexing.indices import below, check_out_of_bounds, random_subscript, rows_benchmark
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.inputs import TRANSPOSED, Input, leaf, listed
from tests.verify.random_inputs import random_input

HITS = ("_index_put_impl_",)
MATRIX, BLOCK = Input((37, 131)), Input((5, 6, 7, 8))


def put_in_place(x, values, accumulate, *indices):
    return torch.ops.aten._index_put_impl_(x, indices, values, accumulate)


def put(name, x, values, *indices, **marks):
    return Case(f"index_put_ {name}", HITS, put_in_place, (x, values, False, *indices), exact=True, **marks)


def accumulate(name, x, values, *indices, **marks):
    return Case(f"index_put_ accumulating {name}", HITS, put_in_place, (x, values, True, *indices), **marks)


def assign(x, rows, columns, value):
    """With one index, torch 2.15 and later would call `index_fill_`."""
    x[:, rows, columns] = value
    return x


CASES = [
    put("rows", MATRIX, Input((5, 4, 131)), below(37, 5, 4, negative=True, distinct=True), edge=True),
    accumulate("rows", Input((9, 24), bfloat16), Input((70, 24), bfloat16), below(9, 70, negative=True), edge=True),
    put("one row for all", Input((37, 64), bfloat16, order=TRANSPOSED), Input((64,), bfloat16), below(37, 9)),
    put("not adjacent", BLOCK, Input((3, 5, 7)), None, below(6, 3, distinct=True), None, below(8, 3, dtype=int32)),
    Case("assigning a number", HITS, assign, (Input((3, 9, 20), float16), below(9, 7), below(20, 7), 0.1), exact=True),
    accumulate("elements", MATRIX, Input((40, 9)), below(5, 40, 1, negative=True), below(7, 9, negative=True)),
    accumulate("in the middle", BLOCK, Input((5, 9, 8)), None, below(6, 9), below(7, 9)),
    accumulate("not adjacent", BLOCK, Input((9, 1, 7)), None, below(6, 9), None, below(8, 1)),
    accumulate("a number from the CPU", Input((7,), float64), Input((), float64, on_cpu=True), below(7, 50)),
    accumulate("integers", Input((9, 4), int64), Input((50, 4), int64), below(9, 50)),
    accumulate(
        "many elements", Input((70_000,)), Input((9000,)), below(70_000, 9000, put=((slice(2500), 5),)), gpu=True
    ),
    accumulate("large", Input((100_000, 40)), Input((200_001, 40)), below(100_000, 200_001), gpu=True),
]

GRADIENTS = [Case("index_put", HITS, lambda x, v, i: x.index_put((i,), v, True), (leaf(3, 5), leaf(4, 5), below(3, 4)))]


def random_accumulation(rng):
    shape, indices = random_subscript(rng)
    on_meta = [index and torch.empty(index.shape, dtype=int64, device="meta") for index in indices]
    reached = torch.ops.aten.index(torch.empty(shape, device="meta"), on_meta).shape
    return accumulate(
        "", random_input(rng, shape, float32, False), random_input(rng, tuple(reached), float32), *indices
    )


RANDOM = {random_accumulation: 1}


def accumulated_rows(x, index, source):
    return torch._index_put_impl_(x, (index,), source, True)


BENCHMARKS = [rows_benchmark("other", "index_put_ accumulating", *HITS, accumulated_rows, 8192, fp32(8192, 4096))]


@pytest.mark.usefixtures("each_launcher")
@each([case for case in CASES if "number" in case.name or case.name == "index_put_ not adjacent"])
def test_each_launcher_passes_on_the_indices_and_a_number(case, device):
    check(case, device)


@each(
    [
        put("values that do not broadcast", MATRIX, Input((4, 131)), below(37, 5)),
        put("values of another dtype", MATRIX, Input((5, 131), float16), below(37, 5)),
        Case("of its own rows", HITS, lambda x, i: x.index_put_((i,), x), (MATRIX, below(37, 37))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "a mask as an index": put("by a mask", MATRIX, Input((131,)), Input((37,), torch.bool)),
    "unsupported dtype": accumulate("int8", Input((9,), int8), Input((20,), int8), below(9, 20)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_falls_back_even_when_strict(reason, device):
    check_declined(DECLINED[reason], device, reason, strict=True)


@each([make("past the end", MATRIX, Input((2, 131)), listed([0, 37], int64)) for make in (put, accumulate)])
def test_an_index_out_of_bounds_raises_on_the_cpu(case, block):
    check_out_of_bounds(case, block)
