"""var, std, var_mean and std_mean."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import HIDDEN
from tests.benchmark.tuning import shapes
from tests.verify.base_op.reductions.calls import on_every_path, reduction, reduction_benchmark, with_lines
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.inputs import INF, NAN, Input, leaf, matrix
from tests.verify.op_rows import OpInfo, PlannerCall

VAR, STD, VAR_MEAN, STD_MEAN = (f"{op}.correction" for op in ("var", "std", "var_mean", "std_mean"))

CASES = [
    *on_every_path(VAR_MEAN, float32, "with a large mean", mean=100.0, std=0.01),
    *(case for case in on_every_path(STD, bfloat16, mean=3.0) if "rows" in case.name or "warp" in case.name),
    reduction(STD_MEAN, "fp64", matrix(float64, mean=1e3), 1),
    reduction(VAR_MEAN, "about zero", Input((300, 131)), 1),
    reduction(VAR, "fp16 whose squares overflow", matrix(float16, mean=1000.0, std=100.0), 1),
    reduction(VAR, "after an outlier", Input((2500, 24), put=((0, 1e4),)), 0),
    *(reduction(VAR, f"correction={value}", matrix(), 1, correction=value) for value in (0, 2, 0.5, -3)),
    reduction(VAR, "biased", matrix(), 1, False, True),
    reduction(STD, "of everything", matrix()),
    reduction(VAR_MEAN, "over two dims", Input((5, 6, 7)), (0, 2), keepdim=True),
    reduction(VAR_MEAN, "0-d", Input(()), correction=0),
    *(
        reduction(VAR, f"nan and inf over {dim}", with_lines([[(0, NAN)], [(130, INF)], [(0, -INF)]], 131, dim), dim)
        for dim in (0, 1)
    ),
]

OPINFO = [OpInfo("var_mean unbiased", VAR_MEAN, (float32,))]

GRADIENTS = [Case("std", (STD,), lambda x: x.std(1), (leaf(3, 5),))]

PLANNER_CALLS = [PlannerCall("variance of columns", lambda x, row: x.var(0, correction=0), scratch=True)]


def var(x, dim):
    return x.var(dim)


BENCHMARKS = [reduction_benchmark("tail", VAR, var, HIDDEN, 1)]


def survey(rng):
    return [
        reduction_benchmark("", VAR, var, shapes.block(rng), rng.randrange(1, 3)),
        reduction_benchmark("", VAR, var, shapes.matrix(rng), 1),
    ]


def sweeps():
    from tests.benchmark.tuning import candidates

    yield candidates.subtiled_rows_sweep(BENCHMARKS[0])


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize(("shape", "dim"), [((4, 1031), 1), ((9001, 4), 0)], ids=str)
def test_a_constant_has_no_variance_at_all(shape, dim, dtype, block, device):
    values = torch.tensor([0.1, -12345.678, 1e30, torch.finfo(dtype).min], dtype=dtype, device=device)
    x = values.unsqueeze(dim).expand(shape).contiguous()
    with block(strict=True) as report:
        variance, mean = torch.var_mean(x, dim)
    assert report.hits[VAR_MEAN] == 1
    assert not variance.any() and torch.equal(mean, values)


def test_pytorch_still_warns_of_too_few_elements(device):
    with pytest.warns(UserWarning, match="degrees of freedom"):
        check_declined(reduction(VAR, "of one", Input((5, 1)), 1), device, "no degrees of freedom", strict=True)


@each(
    [
        reduction(VAR, "dim too large", matrix(), 2),
        reduction(STD, "dim repeated", matrix(), (1, -1)),
        reduction(VAR_MEAN, "integers", matrix(torch.int32), 1),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)
