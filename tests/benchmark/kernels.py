"""Latency, device time and scratch memory of one case, with PyTorch's kernels or with ours."""

from contextlib import nullcontext

from tests.benchmark.checks import check_ours, is_small, overrides
from tests.benchmark.timing import blocking_call, device_time, floor_time, rotating_sets, scratch_bytes


def measure_column(case, column, benchmark, results, device):
    benchmark.group = case.group
    with results.record(case, column) as entry:
        try:
            if column == "ours":
                check_ours(case, device)
        finally:  # the time of a wrong result enters no table, but helps whoever has to fix it
            run, block = (case.ours, overrides(device)) if column == "ours" else (case.run, nullcontext())
            _measure(case, run, block, benchmark, entry, device)
    if column == "native":
        with results.record(case, "floor") as floor:
            floor["device_us"] = floor_time(case.bytes_moved, device)
    benchmark.extra_info.update(entry)


def _measure(case, run, block, benchmark, entry, device):
    small = is_small(device)
    sets = rotating_sets(case.make, device, small)
    with block:
        entry["device_us"] = device_time(run, sets)
        entry["scratch_bytes"] = scratch_bytes(run, sets[0])
        benchmark.pedantic(blocking_call(run, sets), warmup_rounds=0 if small else 5, rounds=1 if small else 30)
    if benchmark.stats:  # absent when pytest-benchmark is disabled, as under xdist
        entry["latency_us"] = benchmark.stats.stats.median * 1e6
