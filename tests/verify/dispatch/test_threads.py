"""A block belongs to its thread and its backward passes; `enable` belongs to every thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.verify import workload
from tests.verify.fresh_process import run_in_fresh_process
from xpu_extension import is_enabled

HANG_SECONDS = 120
each_launcher = pytest.mark.usefixtures("each_launcher")


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@each_launcher
def test_a_block_does_not_reach_other_threads(block, x):
    with block() as report:
        enabled, total = on_a_new_thread(lambda: (is_enabled(), x + 1.5))
    assert not enabled
    assert total.tolist() == [[2.5] * 8] * 4
    assert not (report.hits or report.fallbacks)


@each_launcher
def test_enable_reaches_other_threads_even_from_a_block_that_is_off(enable, block, x):
    report = enable()
    with block(False):
        enabled, _ = on_a_new_thread(lambda: (is_enabled(), x + x))
    assert enabled
    assert report.hits == {"add.Tensor": 1}


@each_launcher
def test_each_thread_counts_its_own_backward_passes(block, x):
    barrier = threading.Barrier(3, timeout=HANG_SECONDS)

    def work(enabled, passes):
        leaf = x.clone().requires_grad_()
        with block(enabled) as report:
            barrier.wait()
            for _ in range(passes):
                torch.autograd.grad(F.layer_norm(leaf, (8,)), leaf, x)
            barrier.wait()
        return report.hits["native_layer_norm_backward"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (True, True, False), (2, 3, 4))) == [2, 3, 0]


@each_launcher
def test_a_cached_kernel_as_a_new_threads_first_work(block, device):
    args = workload.make_args(device)

    def work():
        with block(strict=True) as report:
            return workload.run(*args), report

    # The freed results leave memory in the cache, so that not even an allocation prepares the new thread.
    work()
    results, report = on_a_new_thread(work)
    assert report.hits == workload.HITS
    workload.assert_right(results, args)


def test_four_threads_enter_leave_and_run_ops_for_20_seconds(device):
    def stress(device):
        import threading
        import time
        from concurrent.futures import ThreadPoolExecutor

        import torch

        from tests.verify import workload
        from xpu_extension import use_open_triton

        barrier = threading.Barrier(4)

        def work(args):
            native = workload.run(*args)
            barrier.wait()  # so that all four meet the same kernels cold
            deadline, ours = time.monotonic() + 20, None
            while ours is None or time.monotonic() < deadline:
                with use_open_triton(device=device, strict=True) as report:
                    inside = workload.run(*args)
                    with use_open_triton(False):
                        nested = workload.run(*args)
                outside = workload.run(*args)
                ours = ours or inside
                assert report.hits == workload.HITS
                assert all(map(torch.equal, inside + nested + outside, ours + native + native))
            return ours

        torch.manual_seed(0)
        torch.set_num_threads(1)
        inputs = [workload.make_args(device) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            for results, args in zip(list(pool.map(work, inputs)), inputs, strict=True):
                workload.assert_right(results, args)

    assert run_in_fresh_process(stress, device.type) == ""
