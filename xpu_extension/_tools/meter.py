"""Measuring the time and the memory of steps, without holding them up."""

import time
from typing import Any

import torch


class HostMeter:
    """For the CPU, whose work is done when its calls return."""

    def mark(self) -> Any:
        return time.perf_counter()

    def ms_between(self, start: Any, end: Any) -> float:
        return (end - start) * 1e3

    def wait(self) -> None:
        pass

    def reset_peak(self) -> None:
        pass

    def peak_bytes(self) -> int | None:
        return None


class DeviceMeter(HostMeter):
    """A mark is an event, which the device reaches once it has done all that the host asked for until then.

    So the time between two is a step's, whichever of the two is the limit. Waiting for the device at each step would
    keep the host from loading the next batch meanwhile.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    def mark(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self._device))
        return event

    def ms_between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end)

    def wait(self) -> None:
        self._module.synchronize(self._device)

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats(self._device)

    def peak_bytes(self) -> int | None:
        return self._module.max_memory_allocated(self._device)


def meter_for(device: torch.device) -> HostMeter:
    return HostMeter() if device.type == "cpu" else DeviceMeter(device)
