"""The `decode` model with a new prompt length each time, so that our ops keep meeting shapes with no plan yet."""

import pytest

from tests.benchmark.case import Benchmark
from tests.benchmark.checks import is_small, overrides
from tests.benchmark.models.steps import alternate, eager
from tests.benchmark.results import HOST_GROUP

CASE = Benchmark("decode after a new prompt length each time", HOST_GROUP, None, None, ("add.Tensor",), 0)


@pytest.mark.parametrize("case", [CASE], ids=["new lengths"])
def test_decode(case, zoo, results, device):
    workload = zoo.MODELS["decode"].build(device, is_small(device))
    usual_length = workload.prompt.shape[1]

    def lengthen_prompt(index):
        workload.draw_prompt(usual_length + 1 + index)
        with eager():  # PyTorch's own libraries also plan for a new length, which neither side should pay
            workload.step()

    with results.record(case, "native") as native, results.record(case, "ours") as ours:
        with overrides(device) as report:
            assert workload.step().shape == (1, workload.tokens)
        assert all(report.hits[overload] for overload in case.overloads)
        steps = alternate(workload, lambda: overrides(device), device, 1 if is_small(device) else 23, lengthen_prompt)
        native["host_us"], ours["host_us"] = steps["eager_step_ms"] * 1e3, steps["step_ms"] * 1e3
