"""Wall time, device time and peak memory of whole steps."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def use_caches(folder: Path):
    """Where this process's Triton and Inductor keep what they compile."""
    os.environ["TRITON_CACHE_DIR"] = str(Path(folder, "triton"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))


def clock(device) -> float:
    """Seconds, once the device has finished its work."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def eager():
    """A block with no overrides installed, even if a library's thread has kept them there."""
    from tests.launchers import unregister  # it imports the kernels, which a first step must pay for itself

    unregister()
    yield


def alternate(
    workload, block: Callable[[], AbstractContextManager], device, rounds: int, before_round=lambda index: None
) -> dict:
    """Median steps in `block()` and eager ones, taken in turns so that a drifting clock affects both alike."""
    samples = {"eager_": [], "": []}
    for index in range(rounds):
        before_round(index)
        for prefix, side in [("eager_", eager), ("", block)][:: -1 if index % 2 else 1]:
            with side():
                samples[prefix].append(measure_step(workload, device))
    return {
        prefix + key: statistics.median(step[key] for step in steps)
        for prefix, steps in samples.items()
        for key in steps[0]
    }


def kernel_ms(step: Callable[[], object], device) -> float:
    """The sum of one step's kernels on a GPU. Recording the host's ops as well would take seconds."""
    clock(device)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        clock(device)
    events = [event for event in profiler.events() if event.device_type != DeviceType.CPU]
    return sum(event.self_device_time_total for event in events if not event.is_user_annotation) / 1e3


def measure_step(workload, device):
    on_gpu = torch.device(device).type == "cuda"
    workload.model.zero_grad(set_to_none=True)  # or the last step's gradients could set the peak
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    start = clock(device)
    workload.step()
    step = {"step_ms": (clock(device) - start) * 1e3}
    return step | {"peak_bytes": torch.cuda.max_memory_allocated(device)} if on_gpu else step
