"""Rows for the ops of the window engine, whose results are not shaped as their inputs are."""

import math

from tests.benchmark.case import DTYPES, Benchmark, ForwardBackward, Operand
from tests.verify.compare import Case, gradients
from tests.verify.huge_inputs import HALVES
from tests.verify.inputs import CHANNELS_LAST, FLOATS, Input
from tests.verify.random_inputs import random_layout

LAST = {"order": CHANNELS_LAST}


def first(results):
    return results[0] if isinstance(results, tuple) else results


def with_upstream(forward, x, **layout):
    """Builds `x` as a leaf, and a gradient for the result, which lies as `x` does unless a `layout` is given."""

    def build(device):
        leaf = x.build(device).requires_grad_()
        shape = first(forward(leaf.detach())).shape
        return leaf, Input(tuple(shape), x.dtype, **(layout or {"order": x.order})).build(device)

    return build


def both_passes(name, overload, forward, x, upstream=None, backward=None, **marks):
    def call(x, upstream):
        results = forward(x)
        return results, gradients(first(results), [x], upstream)

    hits = overload, backward or f"{overload}_backward"
    return Case(name, hits, call, with_upstream(forward, x, **upstream or {}), **marks)


def saved(name, overload, forward, x):
    return Case(name, (overload, f"{overload}_backward"), forward, with_upstream(forward, x))


def far_apart(name, overload, forward):
    """A few images, the last of which begins past 2**31 elements."""
    return Case(name, (overload,), lambda x: forward(x[::4096].unflatten(1, (4, 32, 32))), HALVES)


def random_images(rng, sides=(3, 4, 6, 9)):
    """An input, and a layout for the result's gradient."""
    shape = rng.randint(1, 3), rng.choice((1, 3, 8)), *rng.choices(sides, k=2)
    return Input(shape, rng.choice(FLOATS), **random_layout(rng, 4)), random_layout(rng, 4)


def window_benchmark(name, group, overload, forward, x, resized, backward=None):
    """Both passes. `resized` gives each side of the result from the input's."""

    def result_shape(shape):
        return *shape[:2], *map(resized, shape[2:])

    def make(device, small=False):
        leaf = x.make(device, small).requires_grad_()
        return Operand(x.dtype, result_shape(leaf.shape), x.layout).make(device), leaf

    moved = 2 * (x.nbytes + math.prod(result_shape(x.shape)) * DTYPES[x.dtype].itemsize)
    overloads = tuple(dict.fromkeys((overload, backward or f"{overload}_backward")))
    return Benchmark(f"{name} {x} fwd+bwd", group, make, ForwardBackward(forward), overloads, moved)


def random_batch(rng):
    from tests.benchmark.tuning import shapes

    return shapes.images(rng, rng.choice(["", "channels_last"]))


def window_sweep(case, tiles):
    """`tiles` has (vector, chunks, threads) for each pass, under its unrolled taps. The other pass keeps its tile."""
    from tests.benchmark.tuning.candidates import Sweep
    from xpu_extension.ops.engines import window

    current = window.window_tile

    def answer(candidate, work):
        return window.Tile(*candidate[1]) if work.taps == candidate[0] else current(work)

    return Sweep(case, [(window, "window_tile")], [(taps, tile) for taps in tiles for tile in tiles[taps]], answer)
