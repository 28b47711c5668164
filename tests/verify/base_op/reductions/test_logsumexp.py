"""logsumexp."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import HIDDEN
from tests.benchmark.tuning import shapes
from tests.verify.base_op.reductions.calls import on_every_path, reduction, reduction_benchmark, with_lines
from tests.verify.compare import Case, check, check_rejected, default_dtype, each
from tests.verify.inputs import INF, NAN, Input, leaf, matrix
from tests.verify.op_rows import OpInfo

OP, EVERY = "logsumexp", slice(None)


def awkward(length, dim, dtype):
    last = length - 1
    lines = [
        [(EVERY, -INF)],
        [(slice(last), -INF)],
        [(last, INF)],
        [(0, INF), (1, -INF), (length // 2, INF)],
        [(EVERY, -INF), (2, NAN)],
        [(0, INF), (last, NAN)],
        [(last, 200.0)],
    ]
    return reduction(OP, f"of {length} with inf and nan over {dim}", with_lines(lines, length, dim, dtype), dim)


CASES = [
    *on_every_path(OP, float32, "far below zero", mean=-200.0),
    *(case for case in on_every_path(OP, bfloat16) if "split" in case.name or "warp" in case.name),
    *(reduction(OP, str(dtype), matrix(dtype), 1) for dtype in (float16, float64, torch.int8, torch.bool)),
    awkward(131, 1, float32),
    awkward(20_011, 1, float32),
    awkward(9001, 0, bfloat16),
    reduction(OP, "of the lowest value", matrix(put=((EVERY, torch.finfo(float32).min),)), 1),
    reduction(OP, "over two dims", Input((5, 6, 7)), (0, -1), True),
    reduction(OP, "over no dims", matrix(), (), True),
    reduction(OP, "0-d", Input(()), 0),
]

OPINFO = [OpInfo(OP, OP, (float32,), thinned=True)]

GRADIENTS = [Case(OP, (OP,), lambda x: x.logsumexp(1), (leaf(3, 5),))]


def logsumexp(x, dim):
    return x.logsumexp(dim)


BENCHMARKS = [reduction_benchmark("tail", OP, logsumexp, HIDDEN, 1)]


def survey(rng):
    return [reduction_benchmark("", OP, logsumexp, shapes.block(rng), rng.randrange(3))]


def sweeps():
    from tests.benchmark.tuning import candidates

    yield candidates.subtiled_rows_sweep(BENCHMARKS[0])


@pytest.mark.usefixtures("each_launcher")
def test_integers_give_the_default_dtype(device):
    for dtype in float32, bfloat16:
        with default_dtype(dtype):
            check(reduction(OP, "int8", matrix(torch.int8), 1), device)


@each(
    [
        reduction(OP, "dim too large", matrix(), 2),
        reduction(OP, "dim repeated", matrix(), (1, -1)),
        reduction(OP, "no dims", matrix(), ()),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)
