"""ATen's ops, with PyTorch's kernels and with ours."""

import pytest

from tests.benchmark.cases import CASES
from tests.benchmark.kernels import measure_column


@pytest.mark.parametrize("column", ["native", "ours"])
@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.fused], ids=lambda case: f"{case.group}-{case.name}"
)
def test_kernel(case, column, benchmark, results, device):
    measure_column(case, column, benchmark, results, device)
