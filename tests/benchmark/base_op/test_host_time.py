"""Host time, on tensors so small that the device is never the limit."""

import contextlib
import dataclasses
import statistics

import pytest
import torch

from tests.benchmark.case import Benchmark, bf16, channel_norm_benchmarks, fp32, maker, pointwise_benchmark
from tests.benchmark.checks import check_ours, is_small, overrides
from tests.benchmark.results import HOST_GROUP
from tests.benchmark.timing import host_time
from tests.launchers import shared_launcher, unregister, using
from tests.verify.base_op.elementwise.test_add import add_benchmark, plus
from tests.verify.base_op.loss.test_cross_entropy import cross_entropy_benchmarks
from tests.verify.base_op.movement.test_cat import swap_benchmark
from tests.verify.base_op.movement.test_copy import cast_benchmark
from tests.verify.base_op.norm.test_group_norm import group_norm
from tests.verify.base_op.norm.test_layer_norm import layer_norm_backward_benchmark, layer_norm_benchmark
from tests.verify.base_op.norm.test_rms_norm import rms_norm_benchmark
from tests.verify.base_op.reductions.test_sum import sum_benchmark
from tests.verify.base_op.softmax.test_softmax import softmax_benchmarks
from xpu_extension import is_enabled, use_open_triton

VECTOR = fp32(4096)
ROWS = fp32(8, 1024)
SQUARE = bf16(64, 64)


def vector_and_scalar(device, small=False):
    return VECTOR.make(device, small), 2.5


def complex_vectors(device, small=False):
    return tuple(VECTOR.make(device, small).to(torch.complex64) for _ in range(2))


ADD = add_benchmark(HOST_GROUP, VECTOR, VECTOR)
SERVED = [
    ADD,
    Benchmark(f"add {VECTOR} + scalar", HOST_GROUP, vector_and_scalar, plus, ("add.Tensor",), 2 * VECTOR.nbytes),
    layer_norm_benchmark(HOST_GROUP, ROWS),
    layer_norm_backward_benchmark(HOST_GROUP, ROWS),
    sum_benchmark(HOST_GROUP, ROWS, [1]),
]
OTHER_OPS = [
    Benchmark(f"mul {VECTOR} * {VECTOR}", HOST_GROUP, ADD.make, torch.mul, ("mul.Tensor",), 0),
    Benchmark(f"zero_ {VECTOR}", HOST_GROUP, ADD.make, lambda x, _: x.zero_(), ("zero_",), 0),
    rms_norm_benchmark(HOST_GROUP, ROWS),
    channel_norm_benchmarks(HOST_GROUP, group_norm, fp32(2, 64, 8, 8))[0],
    cast_benchmark(HOST_GROUP, ROWS, "bf16"),
    swap_benchmark(HOST_GROUP, ROWS),
    pointwise_benchmark(HOST_GROUP, "gelu", ROWS),
    softmax_benchmarks(HOST_GROUP, ROWS)[0],
    *cross_entropy_benchmarks(HOST_GROUP, ROWS),
]


def each(cases, suffix=""):
    renamed = [dataclasses.replace(case, name=case.name + suffix) for case in cases]
    return pytest.mark.parametrize("case", renamed, ids=lambda case: case.name)


def compare(case, results, device, block):
    rounds, calls = (1, 1) if is_small(device) else (21, 300)
    with results.record(case, "native") as native, results.record(case, "ours") as ours:
        args = case.make(device, is_small(device))
        native_times, our_times = [], []
        for _ in range(rounds):  # interleaved, so that a drift in the host's speed affects both alike
            unregister()
            native_times.append(host_time(case.run, args, calls))
            with block() as report:
                our_times.append(host_time(case.run, args, calls))
        native["host_us"] = statistics.median(native_times)
        ours["host_us"] = statistics.median(our_times)
    return report


@each(SERVED + OTHER_OPS)
def test_cached_call(case, results, device):
    check_ours(case, device)
    compare(case, results, device, lambda: overrides(device))


@each(SERVED, ", Python launcher")
def test_cached_call_on_the_python_launcher(case, results, device):
    with using(shared_launcher("python", device.type)):
        check_ours(case, device)
        compare(case, results, device, lambda: overrides(device))


@each([Benchmark("add complex64 4096", HOST_GROUP, complex_vectors, plus, (), 0)], ", declined")
def test_declined_call(case, results, device):
    report = compare(case, results, device, lambda: overrides(device))
    assert report.fallbacks and not report.hits


@each([Benchmark(f"mm {SQUARE} @ {SQUARE}", HOST_GROUP, maker(SQUARE, SQUARE), torch.mm, (), 0)], ", not padded")
def test_ordinary_product(case, results, device):
    report = compare(case, results, device, lambda: overrides(device))
    assert not (report.fallbacks or report.hits)


@each([ADD], ", installed but off")
def test_override_that_is_off(case, results, device):
    @contextlib.contextmanager
    def off():
        with overrides(device) as report, use_open_triton(False):
            yield report

    report = compare(case, results, device, off)
    assert not (report.fallbacks or report.hits)


MANY_ROWS = fp32(600, 1024)
GROWING = [
    add_benchmark(HOST_GROUP, MANY_ROWS, fp32(1024)),
    layer_norm_benchmark(HOST_GROUP, MANY_ROWS),
    layer_norm_backward_benchmark(HOST_GROUP, MANY_ROWS),
    sum_benchmark(HOST_GROUP, MANY_ROWS, [0]),
]


@each([dataclasses.replace(case, name=case.name.replace("600x", "Nx")) for case in GROWING], ", first call for each N")
def test_new_shape(case, results, device):
    """The median leaves out the few calls that compile."""
    args = case.make(device, is_small(device))
    calls = [
        [arg[:rows] if isinstance(arg, torch.Tensor) and arg.dim() == 2 else arg for arg in args]
        for rows in range(2, 4 if is_small(device) else 600)
    ]
    for column, block in (("native", contextlib.nullcontext()), ("ours", overrides(device))):
        with results.record(case, column) as entry, block as report:
            entry["host_us"] = statistics.median(host_time(case.run, call, calls=1) for call in calls)
    assert all(report.hits[overload] == len(calls) for overload in case.overloads)


@pytest.mark.parametrize(
    ("case", "nested"),
    [
        (dataclasses.replace(ADD, name="enter and leave a block"), False),
        (dataclasses.replace(ADD, name="enter and leave a nested block"), True),
    ],
    ids=["outermost", "nested"],
)
def test_entering_and_leaving(case, nested, results, device):
    options, calls = ({"device": "cpu"}, 2) if is_small(device) else ({}, 100)

    def cycle():
        with use_open_triton(**options):
            pass
        if not nested:
            unregister()  # in case a library's thread has kept the overrides installed

    with results.record(case, "ours") as entry, overrides(device) if nested else contextlib.nullcontext():
        entry["host_us"] = statistics.median(host_time(cycle, (), calls=calls) for _ in range(9))
        assert is_enabled() == nested
