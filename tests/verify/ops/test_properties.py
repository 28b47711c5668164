"""Random shapes, strides and dtypes. A failure prints the inputs, and its seed reproduces it."""

import contextlib
import math
import random

import pytest
import torch

from tests.verify.cases.activations import ACTIVATIONS, activation
from tests.verify.cases.add import add, add_
from tests.verify.cases.arithmetic import binary, divide
from tests.verify.cases.cat import cat
from tests.verify.cases.copy import copy
from tests.verify.cases.cross_entropy import REDUCTIONS, entropy
from tests.verify.cases.fill import fill
from tests.verify.cases.group_norm import group
from tests.verify.cases.instance_norm import instance
from tests.verify.cases.layer_norm import norm
from tests.verify.cases.mean import mean
from tests.verify.cases.norm_multiply_dropout import fused
from tests.verify.cases.pointwise import neg, power, where
from tests.verify.cases.rms_norm import rms
from tests.verify.cases.roll import roll
from tests.verify.cases.softmax import BOTH, softmax
from tests.verify.cases.sum import total
from tests.verify.compare import check
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, Input
from tests.verify.reference import SKIP_REASON

SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 130)
MAX_ELEMENTS = 6000
# On a GPU nearly every draw compiles a kernel; in the interpreter a draw takes milliseconds.
DRAWS_FOR_A_SEED = {"cpu": 8}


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


def random_arithmetic(rng):
    shape = random_shape(rng)
    a, b = (random_operand(rng, shape, dtype) for dtype in rng.choices(rng.choice([FLOATS, INTEGERS[:-1]]), k=2))
    return binary(rng.choice(("sub", "mul")), "", a, rng.choice([b] * 4 + [3]))


def random_division(rng):
    shape = random_shape(rng)
    dtypes = rng.choices(rng.choice([(torch.float32, torch.float64), INTEGERS[:-1]]), k=2)
    return divide(rng.choice((None, "trunc", "floor")), "", *(random_operand(rng, shape, dtype) for dtype in dtypes))


def random_fill(rng):
    return fill("", random_input(rng, random_shape(rng), rng.choice(FLOATS + INTEGERS)), rng.choice((0, 3, 2.7, True)))


def random_activation(rng):
    shape = random_shape(rng)
    layouts = {name: random_layout(rng, len(shape)) for name in ("x", "upstream")}
    return activation(rng.choice(list(ACTIVATIONS)), "", shape, rng.choice(FLOATS), **layouts)


def random_unary(rng):
    x = random_input(rng, random_shape(rng), rng.choice(FLOATS + INTEGERS[3:-1]))
    return rng.choice([neg("", x), power("", x, rng.choice((0, 1, 2, 2.0, 5)))])


def random_where(rng):
    shape = random_shape(rng)
    return where("", *(random_operand(rng, shape, dtype) for dtype in (torch.bool, *random_dtypes(rng))))


def random_copy(rng):
    shape = random_shape(rng)
    source, target = rng.choices(FLOATS + INTEGERS, k=2)
    # A float that does not fit an integer has no defined value.
    if rng.random() < 0.4 or (source.is_floating_point and target == torch.uint8):
        target = source
    return copy("", random_input(rng, shape, target, expand=False), random_operand(rng, shape, source))


def random_cat(rng):
    shape = random_shape(rng, min_rank=1)
    dim, dtypes = rng.randrange(len(shape)), random_dtypes(rng)[: rng.choice((1, 1, 2))]
    sizes = [shape[dim], *rng.choices((0, 1, 2, 8, shape[dim]), k=rng.randint(0, 4))]
    # Only inputs that agree on a memory format hand it to the result.
    shared = random_layout(rng, len(shape)) if rng.random() < 0.5 else None
    pieces = [
        Input((*shape[:dim], size, *shape[dim + 1 :]), rng.choice(dtypes), **shared or random_layout(rng, len(shape)))
        for size in rng.sample(sizes, len(sizes))
    ]
    return cat(f"along {dim}", dim - rng.choice((0, len(shape))), *pieces)


def random_roll(rng):
    shape = random_shape(rng, min_rank=1)
    dims = rng.choices(range(-len(shape), len(shape)), k=rng.randint(0, 3))
    shifts = rng.choices((0, 1, -1, 3, 8, -16, 1000), k=max(1, len(dims)))
    return roll("", random_input(rng, shape, rng.choice(FLOATS + INTEGERS)), shifts, dims)


def random_dims(rng, rank):
    return [dim - rng.choice((0, rank)) for dim in rng.sample(range(rank), rng.randint(0, rank))]


def random_sum(rng):
    shape = random_shape(rng)
    dims = random_dims(rng, len(shape))
    x = random_input(rng, shape, rng.choice(FLOATS * 2 + INTEGERS))
    return total(f"over {dims}", x, dims, keepdim=rng.random() < 0.5, dtype=rng.choice((None, None, torch.float64)))


def random_mean(rng):
    shape = random_shape(rng)
    dims = random_dims(rng, len(shape))
    return mean(f"over {dims}", random_input(rng, shape, rng.choice(FLOATS)), dims, keepdim=rng.random() < 0.5)


def random_rows(rng, leading=3):
    # In narrower rows the one with the least variance decides the whole error, by luck. The case table has some.
    shape = (*random_shape(rng)[:leading], rng.choice((8, 12, 17, 64)))
    return shape if math.prod(shape) <= MAX_ELEMENTS else random_rows(rng, leading)


def random_parameter(rng, rank=1):
    return rng.choice([None, {}, random_layout(rng, rank, expand=False)])


def random_layouts(rng, shape, *names):
    return {name: random_layout(rng, len(shape), expand=False) for name in names}


def random_layer_norm(rng):
    shape = random_rows(rng)
    dims = rng.randint(1, min(3, len(shape)))
    weight, bias = (random_parameter(rng, dims) for _ in range(2))
    layouts = random_layouts(rng, shape, "x", "upstream")
    return norm("", shape, rng.choice(FLOATS), dims=dims, weight=weight, bias=bias, **layouts)


def random_rms_norm(rng):
    # Below rank 4, because PyTorch composes the norm of a channels_last input from other ops.
    shape = random_rows(rng, leading=2)
    dims = rng.randint(1, len(shape))
    layouts = random_layouts(rng, shape, "x", "upstream")
    return rms("", shape, rng.choice(FLOATS), dims=dims, weight=random_parameter(rng, dims), **layouts)


def random_norm_multiply_dropout(rng):
    shape = random_rows(rng)
    layouts = random_layouts(rng, shape, "x", "u", "upstream")
    return fused("", shape, rng.choice(FLOATS), weight=random_parameter(rng), bias=random_parameter(rng), **layouts)


def random_classes(rng, dim):
    """A shape of few enough rows for the interpreter. In the narrowest rows, luck would decide the error."""
    shape = rng.choices(SIZES[:7], k=rng.randint(dim, 3))
    shape.insert(dim, rng.choice((5, 8, 17, 64, 130)))
    return tuple(shape) if math.prod(shape) <= MAX_ELEMENTS else random_classes(rng, dim)


def random_softmax(rng):
    dim = rng.randint(0, 3)
    shape = random_classes(rng, dim)
    layouts = random_layouts(rng, shape, "x", "upstream")
    return softmax(rng.choice(BOTH), f"over {dim}", shape, rng.choice(FLOATS), dim=dim, **layouts)


def random_cross_entropy(rng):
    shape, reduction = random_classes(rng, 1), rng.choice(REDUCTIONS)
    options = {"reduction": reduction, "label_smoothing": rng.choice((0.0, 0.2)), "ignore_index": rng.choice((-100, 1))}
    layouts = {"x": random_layout(rng, len(shape)), "target": random_layout(rng, len(shape) - 1)}
    if reduction == "none":
        layouts["upstream"] = random_layout(rng, len(shape) - 1)
    # PyTorch's smoothed total overflows fp16.
    dtype = rng.choice([dtype for dtype in FLOATS if dtype != torch.float16])
    return entropy(str(options), shape, dtype, weight=random_parameter(rng), **layouts, **options)


def random_planes(rng, channels):
    """The shape of a batch, and options for a norm over its planes."""
    shape = (rng.randint(1, 3), channels, *rng.choices((2, 3, 4), k=rng.randint(0, 2)), rng.choice((8, 12, 17)))
    weight = random_parameter(rng)
    bias = None if weight is None else random_parameter(rng)
    return shape, {"weight": weight, "bias": bias, **random_layouts(rng, shape, "x", "upstream")}


def random_group_norm(rng):
    groups = rng.randint(1, 3)
    shape, options = random_planes(rng, groups * rng.choice((2, 3, 5)))
    return group("", shape, groups, rng.choice(FLOATS), **options)


def random_instance_norm(rng):
    shape, options = random_planes(rng, rng.choice((2, 3, 8)))
    return instance("", shape, rng.choice(FLOATS), running=rng.choice((None, "update", "use")), **options)


# The first op on each engine gets the most seeds.
SEEDS = {
    **dict.fromkeys([random_add, random_add_, random_sum, random_layer_norm], 12),
    **dict.fromkeys([random_cat, random_roll, random_softmax, random_cross_entropy], 2),
    **dict.fromkeys([random_activation, random_unary, random_where, random_copy], 2),
    **dict.fromkeys([random_arithmetic, random_division, random_fill, random_mean], 3),
    **dict.fromkeys([random_rms_norm, random_group_norm, random_instance_norm, random_norm_multiply_dropout], 3),
}


@pytest.mark.parametrize(
    ("generate", "seed"), [(generate, seed) for generate in SEEDS for seed in range(SEEDS[generate])]
)
def test_random_calls_match_native(generate, seed, device):
    rng, checked = random.Random(seed), 0
    for _ in range(DRAWS_FOR_A_SEED.get(device.type, 2)):
        case = generate(rng)
        print(case.name, case.args)
        with contextlib.suppress(pytest.skip.Exception):  # a draw in fp64 must not cost the others
            check(case, device)
            checked += 1
    if not checked:
        pytest.skip(SKIP_REASON)
