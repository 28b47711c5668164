"""Random shapes, layouts and dtypes, for the generators in an op's `RANDOM`."""

import math

from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, Input

SIZES = (1, 1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 130)
MAX_ELEMENTS = 6000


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


def random_dims(rng, rank):
    return [dim - rng.choice((0, rank)) for dim in rng.sample(range(rank), rng.randint(0, rank))]


def random_rows(rng, leading=3):
    # In narrower rows the one with the least variance decides the whole error, by luck. The case table has some.
    shape = (*random_shape(rng)[:leading], rng.choice((8, 12, 17, 64)))
    return shape if math.prod(shape) <= MAX_ELEMENTS else random_rows(rng, leading)


def random_parameter(rng, rank=1):
    return rng.choice([None, {}, random_layout(rng, rank, expand=False)])


def random_layouts(rng, shape, *names):
    return {name: random_layout(rng, len(shape), expand=False) for name in names}


def random_classes(rng, dim):
    """A shape of few enough rows for the interpreter. In the narrowest rows, luck would decide the error."""
    shape = rng.choices(SIZES[:7], k=rng.randint(dim, 3))
    shape.insert(dim, rng.choice((5, 8, 17, 64, 130)))
    return tuple(shape) if math.prod(shape) <= MAX_ELEMENTS else random_classes(rng, dim)


def random_batch(rng, channels):
    """The shape of a batch, and options for a norm with a parameter for each channel."""
    shape = (rng.randint(1, 3), channels, *rng.choices((2, 3, 4), k=rng.randint(0, 2)), rng.choice((8, 12, 17)))
    weight = random_parameter(rng)
    bias = None if weight is None else random_parameter(rng)
    return shape, {"weight": weight, "bias": bias, **random_layouts(rng, shape, "x", "upstream")}
