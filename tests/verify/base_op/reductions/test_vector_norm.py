"""linalg.vector_norm."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import bf16
from tests.benchmark.tuning import shapes
from tests.verify.base_op.reductions.calls import on_every_path, reduction, reduction_benchmark, with_lines
from tests.verify.compare import Case, check, check_rejected, each
from tests.verify.inputs import INF, NAN, Input, leaf, matrix
from tests.verify.op_rows import PlannerCall

OP, ORDERS = "linalg_vector_norm", (2, 1, 0, INF, -INF, 3, 0.5, -1.5)
SPECIAL = with_lines([[(130, NAN)], [(0, -INF)], [(5, 0.0), (6, -0.0)], [(slice(None), 0.0)]], 131, 1)

CASES = [
    *on_every_path(OP, bfloat16),
    *(reduction(OP, f"of order {order} with nan, inf and zeros", SPECIAL, order, 1) for order in ORDERS),
    *(reduction(OP, f"of order {order} in splits", Input((2500, 24)), order, 0) for order in (2, -INF, -1.5)),
    *(reduction(OP, f"of order {order} of one element", Input((5, 1), std=1e30), order, 1) for order in (2, 0)),
    reduction(OP, "fp64", matrix(float64), 3, 1),
    reduction(OP, "fp16 whose squares overflow", matrix(float16, mean=1000.0), 2, 1),
    reduction(OP, "bf16 as fp32", matrix(bfloat16), 2, 1, dtype=float32),
    reduction(OP, "fp32 as fp64", matrix(), 2, 1, dtype=float64),
    reduction(OP, "of everything", Input((200, 201))),
    reduction(OP, "over two dims", Input((5, 6, 7)), 1, (0, -1), True),
    reduction(OP, "0-d", Input(())),
    Case("norm", (OP,), lambda x: x.norm(dim=1), (matrix(),)),
    Case("normalize", (OP,), torch.nn.functional.normalize, (matrix(),)),
]

GRADIENTS = [Case("vector_norm", (OP,), lambda x: torch.linalg.vector_norm(x, dim=1), (leaf(3, 5),))]

PLANNER_CALLS = [PlannerCall("norm of all", lambda x, row: torch.linalg.vector_norm(x))]


def vector_norm(x, dim):
    return torch.linalg.vector_norm(x, dim=dim)


BENCHMARKS = [reduction_benchmark("tail", OP, vector_norm, bf16(524288, 96), 1)]


def survey(rng):
    return [reduction_benchmark("", OP, vector_norm, shapes.matrix(rng, 2**12), 1)]


def sweeps():
    from tests.benchmark.tuning import candidates

    for x in bf16(524288, 96), bf16(65536, 768):
        yield candidates.thirds_sweep(reduction_benchmark("", OP, vector_norm, x, 1), x.sizes[1] // 3)


@pytest.mark.usefixtures("each_launcher")
def test_each_order_has_its_own_plan(device):
    for order in 2, 3, 2.5, 2:
        check(reduction(OP, "rows", matrix(), order, 1), device)


@each(
    [
        reduction(OP, "dim too large", matrix(), 2, 2),
        reduction(OP, "dim repeated", matrix(), 2, (1, -1)),
        reduction(OP, "integers", matrix(torch.int32), dtype=float32),
        reduction(OP, "narrowed", matrix(), dtype=float16),
        reduction(OP, "as the other half", matrix(bfloat16), dtype=float16),
        reduction(OP, "as integers", matrix(), dtype=torch.int64),
        reduction(OP, "a complex order", matrix(), 2j),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)
