"""Indices for the cases and benchmarks of this family, and the check on those that are out of bounds."""

import math

import torch

from tests.benchmark.case import Benchmark, Operand
from tests.verify.compare import assert_identical, error_of
from tests.verify.inputs import Input, replicate
from tests.verify.random_inputs import random_layout, random_shape


def below(size, *shape, dtype=torch.int64, **options):
    return Input(shape, dtype, classes=size, **options)


def random_elements(rng):
    """The shape of a tensor, a dimension, and an index for `gather` or `scatter` along it."""
    shape = random_shape(rng, min_rank=1)
    dim = rng.randrange(len(shape))
    sizes = [rng.choice((size, size, rng.randint(1, size))) for size in shape]
    sizes[dim] = rng.choice((1, 2, 3, shape[dim]))
    dtype = rng.choice((torch.int64, torch.int64, torch.int32))
    return shape, dim, below(shape[dim], *sizes, dtype=dtype, **random_layout(rng, len(shape)))


def random_subscript(rng):
    """The shape of a tensor, and indices for `aten.index`."""
    shape, common = random_shape(rng, min_rank=1), rng.choices((1, 2, 3, 8), k=rng.randint(0, 3))
    indices = [None] * len(shape)
    for dim in rng.sample(range(len(shape)), rng.randint(1, min(3, len(shape)))):
        sizes = [rng.choice((size, size, 1)) for size in common[rng.randint(0, len(common) // 2) :]]
        dtype = rng.choice((torch.int64, torch.int64, torch.int32))
        indices[dim] = below(shape[dim], *sizes, dtype=dtype, negative=True, **random_layout(rng, len(sizes)))
    others = math.prod(size for size, index in zip(shape, indices, strict=True) if index is None)
    return (shape, indices) if others * math.prod(common) <= 6000 else random_subscript(rng)


def is_out_of_bounds(sample):
    """For PyTorch's error inputs of (dim, index, ...). Such a call has a plan, and so counts as no fallback."""
    x, (dim, index, *_) = sample.input, sample.args
    return -x.dim() <= dim < x.dim() and bool((index >= x.size(dim)).any())


def check_out_of_bounds(case, block):
    """On the CPU: PyTorch's error, and nothing written."""
    args = case.build("cpu")
    ours = replicate(args)
    with block(device="cpu", strict=True):
        error = error_of(case.call, ours)
    assert_identical(ours, args)
    assert error and error == error_of(case.call, args)


def random_rows(count, table: Operand):
    """A `make` for the table, an index of `count` of its rows, and as many rows of its width."""

    def make(device, small=False):
        x = table.make(device, small)
        rows = Operand(table.dtype, (count, *table.shape[1:])).make(device, small)
        return x, torch.randint(len(x), (len(rows),), device=device), rows

    return make


def clamped_offsets(x: Operand):
    """A `make` for a batch of square matrices, their relative positions as in DeBERTa, and a second batch."""

    def make(device, small=False):
        scores = x.make(device, small)
        position = torch.arange(length := scores.shape[-1], device=device)
        offsets = (position[:, None] - position + length // 2).clamp(0, length - 1)
        return scores, offsets.expand_as(scores), x.make(device, small)

    return make


def without_source(make):
    return lambda device, small=False: make(device, small)[:2]


def rows_benchmark(group, name, overload, run, count, table: Operand, reads=False) -> Benchmark:
    """`run` takes the table and the index, and unless it only `reads`, the rows to write."""
    make, moved = random_rows(count, table), count * (table.nbytes // table.shape[0] + 8) + table.nbytes
    shape = "x".join(map(str, table.shape))
    title = f"{name} {table.dtype} {count} {'of' if reads else 'into'} {shape}"
    if reads:
        return Benchmark(title, group, without_source(make), run, (overload,), moved)
    return Benchmark(title, group, make, run, (overload,), moved + table.nbytes)
