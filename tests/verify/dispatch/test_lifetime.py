"""The overrides through a process's life: forks, many shapes, exit, and the next process."""

import pytest

from tests.launchers import NAMES, shared_launcher
from tests.verify.fresh_process import run_in_fresh_process


@pytest.mark.parametrize("name", NAMES)
def test_forked_workers_and_an_exit_while_enabled(name, device):
    def script(name, device):
        import threading

        import torch

        import xpu_extension
        from tests.launchers import new_launcher
        from xpu_extension._dispatch import registration

        launcher = new_launcher(name, device)
        registration.choose_launcher = lambda backend, strict: launcher
        report = xpu_extension.enable(device=device)

        def collate(batch):
            with xpu_extension.use_open_triton(False):
                first = torch.tensor(batch) + 1
            return first + 1

        (torch.ones(2, device=device) + 1).sum()
        loader = torch.utils.data.DataLoader(
            range(8), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        )
        assert sum((batch.to(device) + 1).sum().item() for batch in loader) == 52
        assert report.hits["add"] >= 5

        def never_leaves():
            xpu_extension.use_open_triton(device=device).__enter__()
            torch.ones(2, device=device, requires_grad=True).add(1).sum().backward()

        never_leaves()
        thread = threading.Thread(target=never_leaves)
        thread.start()
        thread.join()

    shared_launcher(name, device.type)  # so that the script has nothing to build
    assert run_in_fresh_process(script, name, device.type, PYTHONWARNINGS="ignore::DeprecationWarning") == ""


@pytest.mark.gpu
def test_100000_shapes_leave_memory_flat(device):
    def script(device):
        import resource

        import torch

        from xpu_extension import use_open_triton

        x, peaks = torch.ones(100_000, device=device), []
        with use_open_triton(strict=True) as report:
            for start in range(0, 100_000, 20_000):
                for length in range(start + 1, start + 20_001):
                    x[:length].add_(1)
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert report.hits["add"] == x[0] - 1 == 100_000
        assert peaks[-1] - peaks[0] < 4096, peaks  # kilobytes; keeping each plan would take over 50,000

    assert run_in_fresh_process(script, device.type) == ""


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(device, tmp_path):
    def script(device, may_compile):
        import subprocess

        from tests.verify import workload
        from xpu_extension import use_open_triton

        started, start = [], subprocess.Popen.__init__
        subprocess.Popen.__init__ = lambda self, command, *a, **k: (
            started.append(command) or start(self, command, *a, **k)
        )
        args = workload.make_args(device)
        with use_open_triton(strict=True) as report:
            workload.run(*args)
        assert report.hits == workload.HITS
        assert any("-o" in command for command in started) == may_compile, started

    for may_compile in (True, False):
        assert run_in_fresh_process(script, device.type, may_compile, TRITON_CACHE_DIR=tmp_path) == ""
