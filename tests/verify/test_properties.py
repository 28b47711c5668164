"""Random shapes, strides and dtypes. A failure prints the inputs, and its seed reproduces it."""

import math
import random

import pytest
import torch

from tests.verify.cases.add import add, add_
from tests.verify.cases.layer_norm import norm
from tests.verify.cases.sum import total
from tests.verify.compare import check
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, Input

SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 130)
MAX_ELEMENTS = 6000
# On a GPU nearly every draw compiles a kernel; in the interpreter a draw takes milliseconds.
DRAWS_FOR_A_SEED = {"cpu": 8}
SEEDS = 12


def random_shape(rng, min_rank=0):
    while True:
        shape = tuple(rng.choices(SIZES, k=rng.randint(min_rank, 5)))
        if math.prod(shape) <= MAX_ELEMENTS:
            return shape


def random_layout(rng, rank, expand=True):
    layout = {}
    if rng.random() < 0.5:
        layout["order"] = CHANNELS_LAST if rank == 4 and rng.random() < 0.5 else tuple(rng.sample(range(rank), rank))
    if rng.random() < 0.3:
        layout["steps"] = tuple(rng.choices((1, 1, 2, 3, 0 if expand else 1), k=rank))
    if rng.random() < 0.2:
        layout["pad"] = rng.choice((1, 8))
    if rng.random() < 0.3:
        layout["offset"] = rng.choice((1, 2, 8))
    return layout


def random_input(rng, shape, dtype, expand=True):
    return Input(shape, dtype, **random_layout(rng, len(shape), expand))


def random_operand(rng, shape, dtype):
    """Something that broadcasts to `shape`."""
    if rng.random() < 0.5:
        shape = tuple(rng.choice((size, size, 1)) for size in shape[rng.randint(0, len(shape)) :])
    return random_input(rng, shape, dtype)


def random_dtypes(rng):
    # A random int32 or int64 would overflow fp16, and an output full of infinities checks nothing.
    return rng.choices(rng.choice([FLOATS, FLOATS + INTEGERS[3:], INTEGERS]), k=2)


def random_add(rng):
    shape = random_shape(rng)
    a, b = (random_operand(rng, shape, dtype) for dtype in random_dtypes(rng))
    return add("", a, rng.choice([b] * 9 + [3, -0.75, True]), alpha=rng.choice((1, 1, 2)))


def random_add_(rng):
    shape = random_shape(rng)
    first, second = random_dtypes(rng)
    if not torch.can_cast(second, first):
        first, second = second, first
    return add_("", random_input(rng, shape, first, expand=False), random_operand(rng, shape, second))


def random_sum(rng):
    shape = random_shape(rng)
    dims = [dim - rng.choice((0, len(shape))) for dim in rng.sample(range(len(shape)), rng.randint(0, len(shape)))]
    x = random_input(rng, shape, rng.choice(FLOATS * 2 + INTEGERS))
    return total(f"over {dims}", x, dims, keepdim=rng.random() < 0.5, dtype=rng.choice((None, None, torch.float64)))


def random_layer_norm(rng):
    # In narrower rows the one with the least variance decides the whole error, by luck. The case table has some.
    shape = (*random_shape(rng)[:3], rng.choice((8, 12, 17, 64)))
    if math.prod(shape) > MAX_ELEMENTS:
        return random_layer_norm(rng)
    dims = rng.randint(1, min(3, len(shape)))
    weight, bias = (rng.choice([None, {}, random_layout(rng, dims, expand=False)]) for _ in range(2))
    x, upstream = (random_layout(rng, len(shape), expand=False) for _ in range(2))
    return norm("", shape, rng.choice(FLOATS), dims=dims, x=x, weight=weight, bias=bias, upstream=upstream)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("generate", [random_add, random_add_, random_sum, random_layer_norm])
def test_random_calls_match_native(generate, seed, device):
    rng = random.Random(seed)
    for _ in range(DRAWS_FOR_A_SEED.get(device.type, 2)):
        case = generate(rng)
        print(case.name, case.args)
        check(case, device)
