"""The two launchers make the same keys, pass the same arguments, and give the same bits and counts."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.launchers import NAMES, InterpreterDriver, new_launcher, shared_launcher, using
from tests.verify import op_rows, workload
from tests.verify.compare import assert_identical, default_dtype, each, repeatable_arguments
from tests.verify.inputs import replicate
from xpu_extension._dispatch import api
from xpu_extension._runtime.selection import Selection
from xpu_extension._runtime.signature import MAX_PLANS
from xpu_extension.ops import OPS
from xpu_extension.ops.core.language import jit, tl
from xpu_extension.ops.core.plan import Decline, contiguous_strides
from xpu_extension.ops.core.registry import register
from xpu_extension.ops.engines.pointwise import identity, map_elements


def plan_count(launcher):
    return sum(override.plan_count() for override in launcher.overrides.values())


@each(op_rows.rows("CASES"))
def test_bits_and_counts_are_identical(case, block, device):
    if device.type == "cpu" and not case.edge:
        pytest.skip("the edge cases stand for the rest in the interpreter")
    args, outcomes = repeatable_arguments(case, device), []
    for name in NAMES:
        copies = replicate(args)
        torch.manual_seed(1)
        with using(shared_launcher(name, device.type)), block(strict=True) as report:
            outcomes.append((case.call(*copies), report))
    (python, python_report), (cpp, cpp_report) = outcomes
    assert_identical(cpp, python)
    assert set(case.hits) <= set(cpp_report.hits)
    assert (cpp_report.hits, cpp_report.fallbacks) == (python_report.hits, python_report.fallbacks)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.fp64
def test_a_key_holds_metadata_and_no_values(name, block, device):
    storage = torch.ones(64, device=device)
    x, integers = storage[:16].view(4, 4), torch.ones(4, dtype=torch.int32, device=device)

    def in_float64():
        with default_dtype(torch.float64):
            return integers + 0.5

    # Each group is one new plan.
    groups = [
        [lambda: x + x, lambda: storage[16:32].view(4, 4) + x, lambda: torch.add(x, x, alpha=1)],
        [lambda: storage[1:17].view(4, 4) + x, lambda: storage[2:18].view(4, 4) + x],
        [lambda: x.t() + x],
        [lambda: x[:3] + x[:3]],
        [lambda: x.half() + x],
        [lambda: x + 2, lambda: x + -(2**40)],
        [lambda: x + 2.0, lambda: x + 1e30],
        [lambda: x + True],
        [lambda: torch.add(x, x, alpha=0.5), lambda: torch.add(x, x, alpha=-3.0)],
        [lambda: x + torch.tensor(2.0, dtype=torch.float64), lambda: x + torch.tensor(3.0, dtype=torch.float64)],
        [lambda: integers + 0.5],
        [in_float64],
        [lambda: x.sum(0)],
        [lambda: x.sum(1)],
        [lambda: x.sum(1, keepdim=True)],
        [lambda: x.sum(1, dtype=torch.float64)],
        [lambda: x[:0] + 1, lambda: x[:0] + 2],
    ]
    expected = [[call() for call in group] for group in groups]
    with using(new_launcher(name, device.type)) as launcher, block(include=["add", "sum"]):
        results = []
        for count, group in enumerate(groups, 1):
            results.append([call() for call in group])
            assert plan_count(launcher) == count
    assert_identical(results, expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.fp64
def test_scalars_keep_every_bit(name, block, device):
    doubles, longs = (torch.zeros(3, dtype=dtype, device=device) for dtype in (torch.float64, torch.int64))
    with using(shared_launcher(name, device.type)), block(strict=True) as report:
        results = doubles + 0.1, doubles + 2e300, doubles.float() + 0.1, longs + (2**62 + 1), longs + -(2**63)
        results += (longs + torch.tensor(-5, dtype=torch.int8), doubles + torch.tensor(0.1, dtype=torch.bfloat16))
    expected = 0.1, 2e300, 0.10000000149011612, 2**62 + 1, -(2**63), -5, 0.10009765625
    assert [result[0].item() for result in results] == list(expected)
    assert report.hits["add"] == len(expected)


@jit
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@pytest.mark.parametrize("name", NAMES)
def test_lists_and_keyed_scalars_need_nothing_of_the_launcher(name, block, device):
    def cat(plan, tensors, dim):
        out = plan.allocate(tensors[0].dtype, (sum(tensor.numel for tensor in tensors),))
        start = 0
        for tensor in tensors:
            map_elements(plan, identity, out.view(tensor.shape, (1,), start), [tensor], out.dtype)
            start += tensor.numel
        return out

    def power(plan, x, exponent):
        if exponent != 2:
            raise Decline("not a square")
        out = plan.allocate(x.dtype, x.shape, contiguous_strides(x.shape))
        map_elements(plan, square, out, [x], x.dtype)
        return out

    x = torch.arange(7.0, device=device)
    calls = [lambda: torch.cat([x, x[1:4]]), lambda: torch.cat([x, x[1:4], x]), lambda: x**2, lambda: x**3]
    with mock.patch.dict(OPS, clear=True), mock.patch.object(api, "select", lambda *names: Selection(inverted=True)):
        register("cat")(cat)
        register("pow.Tensor_Scalar", keyed=("exponent",))(power)
        with using(new_launcher(name, device.type)), block(strict=True) as report:
            results = [call() for call in calls]
    assert_identical(results, [call() for call in calls])
    assert report.hits == {"cat": 2, "pow.Tensor_Scalar": 1}
    assert report.fallbacks == {("pow.Tensor_Scalar", "not a square"): 1}


@pytest.mark.parametrize("name", NAMES)
def test_the_plan_cache_is_bounded(name, block, device):
    x = torch.ones(0, 2 * MAX_PLANS, device=device)
    with using(new_launcher(name, device.type)) as launcher, block() as report:
        for length in range(MAX_PLANS + 10):
            x[:, :length] + 1
    assert report.fallbacks["add.Tensor", "empty tensor"] == MAX_PLANS + 10
    assert 0 < plan_count(launcher) <= MAX_PLANS


@pytest.mark.parametrize("name", NAMES)
def test_many_threads_on_cold_keys(name, enable, device):
    barrier = threading.Barrier(8, timeout=120)
    inputs = [torch.arange(float(length), device=device) for length in range(2, 14)]

    def work(_):
        barrier.wait()
        return [(x + x, x.sum()) for x in inputs]

    with using(new_launcher(name, device.type)), ThreadPoolExecutor(8) as pool:
        report = enable(strict=True)
        try:
            results = list(pool.map(work, range(8)))
        finally:
            api.disable()
    assert_identical(results, [[(x + x, x.sum()) for x in inputs]] * 8)
    assert report.hits == dict.fromkeys(["add.Tensor", "sum.dim_IntList"], 8 * len(inputs))


def test_a_failed_launch_raises_and_is_not_a_hit():
    def fail(variant, grid, words):
        raise ValueError("the device is on fire")

    x = torch.ones(3)
    with (
        using(new_launcher("cpp", "cpu", InterpreterDriver(fail))),
        api.use_open_triton(device="cpu") as report,
        pytest.raises(RuntimeError, match="the device is on fire"),
    ):
        x + x
    assert not report.hits


@pytest.mark.usefixtures("each_launcher")
def test_a_counter_that_is_held_stays_live(block, x):
    with block() as report:
        hits, before = report.hits, report.hits.copy()
        x + x
        assert (hits["add"], dict(hits), before) == (1, {"add.Tensor": 1}, {})
        hits.clear()
        x + x
    assert report.hits == {"add.Tensor": 1}


@pytest.mark.gpu
@pytest.mark.usefixtures("each_launcher")
def test_running_out_of_memory_raises_the_usual_error_and_leaks_nothing(block, device):
    args = workload.make_args(device)
    huge = torch.ones(1, 1, device=device).expand(2**26, 2**13)
    before = torch.accelerator.memory_allocated()
    with block() as report:
        for call in (lambda: huge + huge, lambda: torch.layer_norm(huge, (2**13,))):
            with pytest.raises(torch.OutOfMemoryError):
                call()
        assert torch.accelerator.memory_allocated() == before
        assert not report.hits
        results = workload.run(*args)
    workload.assert_right(results, args)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_launcher")
def test_kernels_show_by_name_in_the_profiler(block, device):
    args = workload.make_args(device)
    with block(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        workload.run(*args)
        with torch.profiler.profile() as profile:
            workload.run(*args)
            torch.accelerator.synchronize()
    names = {event.name for event in profile.events()}
    assert {"pointwise_linear", "row_norm", "row_norm_backward", "reduce_tiles"} <= names
