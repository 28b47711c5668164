"""What the tests of the reductions share: a case, a layout for each path through the engine, and a benchmark."""

import math

import torch

from tests.benchmark.case import Benchmark, Operand, maker, with_constants
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, Input, short_name

# name: (shape, dim, options for `Input`). Each gives a combiner another kind of mask, position or partial state.
PATHS = {
    "rows of one lane": ((300, 7), 1, {}),
    "short rows": ((37, 24), 1, {}),
    "short odd rows": ((37, 27), 1, {}),
    "rows": ((37, 144), 1, {}),
    "peeled rows": ((9, 1031), 1, {}),
    "split rows": ((3, 40_003), 1, {}),
    "columns": ((131, 40), 0, {}),
    "split columns": ((2500, 24), 0, {}),
    "strided": ((3, 10, 7, 9), 2, {"order": CHANNELS_LAST, "steps": (1, 2, 1, 1), "offset": 1}),
}
LARGE_PATHS = {
    "a warp for each row": ((4099, 4096), 1, {}),
    "three subtiles": ((70_001, 96), 1, {}),
    "large columns": ((8200, 1024), 0, {}),
    "large columns of odd width": ((8192, 131), 0, {}),
    "many short columns": ((300, 40, 120), 1, {}),
    "narrow columns": ((5001, 21, 8), 1, {}),
    "long narrow columns": ((11_001, 77, 3), 1, {}),
}


def reduction(overload, name, x, *args, edge=False, gpu=False, exact=False, **kwargs):
    """A `dtype` is passed as an argument of the case, so that the reference can widen it."""
    packet = overload.partition(".")[0]
    op = torch.linalg.vector_norm if packet == "linalg_vector_norm" else getattr(torch, packet)

    def call(x, kwargs):
        result = op(x, *args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    return Case(f"{packet} {name}", (overload,), call, (x, kwargs), exact=exact, gpu=gpu, edge=edge)


def on_every_path(overload, dtype, note="", marks=None, **options):
    """`options` go to `Input`."""
    for name, (shape, dim, layout) in (PATHS | LARGE_PATHS).items():
        x, large = Input(shape, dtype, **layout, **options), name in LARGE_PATHS
        name = f"{short_name(dtype)} {name} {note}".strip()
        yield reduction(overload, name, x, dim=dim, gpu=large, edge="peeled" in name, **marks or {})


def with_lines(lines, length, dim, dtype=torch.float32):
    """A matrix to reduce along `dim`. Each of `lines` is the (position, value) pairs of one row or column."""
    shape = (length, len(lines) + 1) if dim == 0 else (len(lines) + 1, length)
    put = [((at, line) if dim == 0 else (line, at), value) for line, pairs in enumerate(lines) for at, value in pairs]
    return Input(shape, dtype, put=tuple(put))


def reduction_benchmark(group: str, overload: str, run, x: Operand, dim: int, result_bytes: int = 0) -> Benchmark:
    """`run` takes the tensor and `dim`. Each result is as wide as an element, or else has `result_bytes`."""
    results = math.prod(x.sizes) // x.sizes[dim]
    moved = x.nbytes + (results * result_bytes or x.nbytes // x.sizes[dim])
    return Benchmark(f"{run.__name__} {x} over {dim}", group, with_constants(maker(x), dim), run, (overload,), moved)
