"""Operands for an op's `survey(rng)` and `sweeps()`."""

import math

from tests.benchmark.case import Operand


def _size(rng, low, high):
    """Spread evenly over the octaves. Half are multiples of 8."""
    size = round(2 ** rng.uniform(math.log2(low), math.log2(high)))
    return -(-size // 8) * 8 if rng.random() < 0.5 else size


def _filled(rng, *inner, layout=""):
    """As many of `inner` as make 1 to 64 MB."""
    dtype = rng.choice(["bf16", "bf16", "fp32"])
    count = 2 ** rng.uniform(20, 26) / Operand(dtype, inner).nbytes
    return Operand(dtype, (max(1, round(count)), *inner), layout)


def images(rng, layout=""):
    side = rng.choice([5, 7, 10, 13, 14, 19, 20, 24, 28, 33, 38, 40, 50, 56, 64, 75, 100])
    return _filled(rng, 32 * rng.choice([1, 2, 3, 4, 8, 10, 16, 32]), side, side, layout=layout)


def matrix(rng, widest=2**16):
    return _filled(rng, _size(rng, 2, widest))


def block(rng, layout=""):
    return _filled(rng, _size(rng, 2, 512), _size(rng, 2, 512), layout=layout)


def rows_of(make, width):
    """As many as make 64 MB. `make` is `bf16`, `fp16` or `fp32`."""
    return make(2**26 // make(width).nbytes, width)
