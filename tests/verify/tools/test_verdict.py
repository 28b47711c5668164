"""From given step times to a verdict."""

import pytest

from xpu_extension._tools.comparison import Unserved
from xpu_extension._tools.verdict import Evidence, Timing, judge

STEADY = [-0.1, 0.0, 0.0, 0.0, 0.1] * 4
SCATTERED = [-30.0, -15.0, 0.0, 15.0, 30.0] * 4


def verdict(ours_ms=50.0, offsets=STEADY, mode="block", device="cuda", **evidence):
    native = Timing.of([100 + offset for offset in offsets], 2**30)
    ours = Timing.of([ours_ms + offset for offset in offsets], 2**29)
    return judge(Evidence(device, mode, "SGD.step", 50, native, ours, **evidence))


@pytest.mark.parametrize(
    ("ours_ms", "offsets", "outcome"),
    [
        (96, STEADY, "faster"),
        (104, STEADY, "slower"),
        (99, STEADY, "within the noise"),
        (90, SCATTERED, "within the noise"),
        (110, SCATTERED, "within the noise"),
        (60, SCATTERED, "faster"),
    ],
)
def test_a_difference_counts_only_beyond_the_noise(ours_ms, offsets, outcome):
    result = verdict(ours_ms, offsets)
    assert (result.outcome, result.speedup) == (outcome, 100 / ours_ms)
    assert outcome in result.summary.lower()


def test_it_tells_times_memory_the_limit_the_ops_and_the_wait():
    unserved = [Unserved("mm", 30.0), Unserved("add", 2.0, "complex dtype")]
    text = str(verdict(device_ms=48.0, unserved=unserved, warm_up_steps=4, warm_up_seconds=5.2))
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "native 20 100.00 100.00 to 100.00 1,024 MiB" in rows and "add 2.00 complex dtype" in rows
    assert "with the overrides 20 50.00 50.00 to 50.00 512 MiB" in rows
    assert "took 5.0 s, which is won back in 100 steps" in text
    assert "The device is the limit" in text and "96% of a step" in text and rows[-1].startswith("Try next: ")


@pytest.mark.parametrize(
    ("evidence", "limit", "advice"),
    [
        ({"device_ms": 10}, "host", "--compile, which replays"),
        ({"device_ms": 10, "launcher": "python"}, "host", "C++ launcher"),
        ({"device_ms": 49, "mode": "fuse"}, "device", "--compile, which fuses"),
        ({"device_ms": 119, "ours_ms": 120}, "device", "--exclude"),
        ({"mode": "compile", "ours_ms": 120}, None, "--fuse"),
        ({"mode": "compile", "device_ms": 10}, "host", "larger batch"),
        ({"mode": "compile", "device_ms": 10, "graph_breaks": ["Graph break in f"]}, "host", "Graph break in f"),
        ({"mode": "compile", "device_ms": 49, "unserved": [Unserved("mm", 30), Unserved("sort", 9)]}, "device", "sort"),
        ({"mode": "compile", "device_ms": 49, "unserved": [Unserved("_foreach_add_", 9)]}, "device", "fused=True"),
        ({"mode": "compile", "device_ms": 49, "unserved": [Unserved("sort", 1)]}, "device", "keep it"),
        ({"mode": "compile", "device_ms": 99, "ours_ms": 100}, "device", "lower precision"),
        ({"device": "cpu", "device_ms": 49}, None, "on a GPU"),
    ],
)
def test_the_limit_and_the_next_thing_to_try(evidence, limit, advice):
    result = verdict(**evidence)
    assert result.limit == limit and advice in result.try_next


@pytest.mark.parametrize(
    ("evidence", "note"),
    [
        ({"device_ms": 49, "offsets": [0, 0, 0, 0, 400] * 4}, "mean is 180.00 ms natively and 130.00 ms"),
        ({}, "No step was profiled"),
        ({"device_ms": 0.0}, "saw no kernel"),
        ({"device": "cpu"}, "mean nothing"),
    ],
)
def test_what_the_figures_leave_out_is_said(evidence, note):
    (found,) = verdict(**evidence).notes
    assert note in found
