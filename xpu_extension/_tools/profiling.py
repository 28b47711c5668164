"""Where one step spends its device time, from PyTorch's profiler."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


class OpCall(NamedTuple):
    stack: tuple[str, ...]
    """The ops that it was called from, outermost first, and then its own name, such as "aten::add"."""
    shapes: list[Any]
    ms: float
    """Without the ops that it calls."""


class Profile(NamedTuple):
    total_ms: float
    """Includes kernels that no op launched."""
    calls: list[OpCall]


def clock(device_type: str) -> float:
    """Seconds, once the current device has finished its work."""
    if device_type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def profile_step(step: Callable[[], object], device_type: str, shapes: bool = False) -> Profile:
    """Runs the step once."""
    with profiling(device_type, shapes) as result:
        step()
    return result()


@contextlib.contextmanager
def profiling(device_type: str, shapes: bool = False) -> Iterator[Callable[[], Profile]]:
    """Gives a function to call after the block. On the CPU the times are the host's."""
    on_host = device_type == "cpu"
    kind = device_type.upper() if hasattr(ProfilerActivity, device_type.upper()) else "PrivateUse1"
    clock(device_type)
    activities = [ProfilerActivity.CPU, *([] if on_host else [getattr(ProfilerActivity, kind)])]
    with profile(activities=activities, record_shapes=shapes, acc_events=True) as profiler:
        yield lambda: _summary(profiler, on_host)
        clock(device_type)


def _summary(profiler: Any, on_host: bool) -> Profile:
    total, calls = 0.0, []
    for event in profiler.events():
        ms = (event.self_cpu_time_total if on_host else event.self_device_time_total) / 1e3
        # A kernel's time is listed under its own name, under the op that launched it, and under any annotation.
        if on_host or (event.device_type != DeviceType.CPU and not event.is_user_annotation):
            total += ms
        if event.device_type == DeviceType.CPU and "::" in event.key and "autograd::" not in event.key:
            calls.append(OpCall(_stack(event), event.input_shapes or [], ms))
    return Profile(total, calls)


def _stack(event: Any) -> tuple[str, ...]:
    names = []
    while event is not None:
        names.append(event.key)
        event = event.cpu_parent
    return tuple(reversed(names))
