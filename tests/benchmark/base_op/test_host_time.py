"""Host time of a cached call, on tensors so small that the device is never the limit."""

import statistics

import pytest

from tests.benchmark.cases import Case, add, add_case, fp32, layer_norm_backward_case, layer_norm_case, sum_case
from tests.benchmark.checks import check_ours, is_small, overrides
from tests.benchmark.results import HOST_GROUP
from tests.benchmark.timing import host_time

VECTOR = fp32(4096)
ROWS = fp32(8, 1024)


def vector_and_scalar(device, small=False):
    return VECTOR.make(device, small), 2.5


HOST_CASES = [
    add_case(HOST_GROUP, VECTOR, VECTOR),
    Case(f"add {VECTOR} + scalar", HOST_GROUP, vector_and_scalar, add, ("add.Tensor",), 2 * VECTOR.nbytes),
    layer_norm_case(HOST_GROUP, ROWS),
    layer_norm_backward_case(HOST_GROUP, ROWS),
    sum_case(HOST_GROUP, ROWS, [1]),
]


@pytest.mark.parametrize("case", HOST_CASES, ids=lambda case: case.name)
def test_host_time(case, results, device):
    small = is_small(device)
    rounds, calls = (1, 1) if small else (9, 500)
    with results.record(case, "native") as native, results.record(case, "ours") as ours:
        check_ours(case, device)
        args = case.make(device, small)
        native_times, our_times = [], []
        for _ in range(rounds):  # interleaved, so that a drift in the host's speed affects both alike
            native_times.append(host_time(case.run, args, calls))
            with overrides(device):
                our_times.append(host_time(case.run, args, calls))
        native["host_us"] = statistics.median(native_times)
        ours["host_us"] = statistics.median(our_times)
