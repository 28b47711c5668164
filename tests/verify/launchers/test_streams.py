"""Kernels go to the tensor's device and the current stream, and can be captured in a graph."""

import pytest
import torch

from tests.verify import workload
from tests.verify.fresh_process import run_in_fresh_process

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("each_launcher")
def test_a_plan_warmed_on_one_stream_runs_on_another(block, device):
    args, later_args = workload.make_args(device), workload.make_args(device)
    with block(strict=True) as report:
        workload.run(*args)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would run during this wait and read the old values.
            torch.cuda._sleep(10**9)
            with block(False):
                for arg, later in zip(args, later_args, strict=True):
                    arg.copy_(later)
            results = workload.run(*args)
    torch.cuda.synchronize()
    assert report.hits == dict.fromkeys(workload.HITS, 2)
    workload.assert_right(results, later_args)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(block):
    current = torch.cuda.current_device()
    for index in (current, (current + 1) % torch.cuda.device_count()):
        args = workload.make_args(torch.device("cuda", index))
        with block(strict=True) as report:
            results = workload.run(*args)
        assert report.hits == workload.HITS
        assert torch.cuda.current_device() == current
        workload.assert_right(results, args)


def test_the_first_use_of_all_is_inside_a_graph_capture():
    def script():
        import torch

        from tests.verify import workload
        from xpu_extension import use_open_triton

        torch.manual_seed(0)
        args, graph = workload.make_args("cuda", rows=16_411), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), use_open_triton(strict=True) as report:
            results = workload.run(*args)
        assert report.hits == workload.HITS
        for _ in range(2):
            for arg in args:
                arg.normal_()
            graph.replay()
            workload.assert_right(results, args)

    assert run_in_fresh_process(script) == ""
