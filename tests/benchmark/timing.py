"""Clocks and gauges. Times are in microseconds; on CPU tensors they only show that the code runs."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROTATION_BYTES = 2**30  # far past any L2 cache, so that every call reads from device memory
MAX_SETS = 128  # bounds the capture time of small cases; 1 MB inputs still rotate through more than L2 holds
WARM_REPLAYS = 3
TIMED_REPLAYS = 11
RESERVED_SHARE = 0.4  # of device memory; releasing the cache is slow, so it waits until this much is held


def tensors_in(values) -> list[torch.Tensor]:
    """The tensors in a tensor or in nested tuples and lists."""
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def on_gpu(args) -> bool:
    return any(tensor.is_cuda for tensor in tensors_in(args))


def rotating_sets(make: Callable[..., tuple], device, small=False, total_bytes=ROTATION_BYTES) -> list[tuple]:
    """Enough results of `make(device, small)` to fill about `total_bytes`."""
    first = make(device, small)
    if not on_gpu(first):
        return [first]
    count = round(total_bytes / sum(tensor.nbytes for tensor in tensors_in(first)))
    return [first, *(make(device, small) for _ in range(min(max(count, 2), MAX_SETS) - 1))]


def device_time(fn: Callable, argument_sets: Sequence[tuple]) -> float:
    """Time a call on the device: the median replay of one CUDA graph that calls `fn` on every set."""
    if not on_gpu(argument_sets[0]):
        return host_time(fn, argument_sets[0], calls=1)
    _release_memory_if_low()
    graph, _outputs = _capture(fn, argument_sets)  # live outputs give each call its own memory to write
    for _ in range(WARM_REPLAYS):
        graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return milliseconds * 1e3 / len(argument_sets)


@functools.cache
def floor_time(bytes_moved: int, device="cuda") -> float:
    """Time PyTorch's fp32 `x * 2` reading and writing this many bytes in all. Call it outside any block."""
    length = bytes_moved // 8 if torch.device(device).type == "cuda" else 1024
    sets = rotating_sets(lambda device, small: (torch.randn(length, dtype=torch.float32, device=device),), device)
    return device_time(lambda x: x * 2, sets)


def host_time(fn: Callable, args: tuple, calls=500) -> float:
    """Time a call on the host, without waiting for the device. Tensors must be tiny for the device to keep up."""
    for _ in range(calls // 10):
        fn(*args)
    if calls > 1 and on_gpu(args):
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        fn(*args)
    return (time.perf_counter() - start) * 1e6 / calls


def blocking_call(fn: Callable, argument_sets: Sequence[tuple]) -> Callable[[], None]:
    """A function that calls `fn` on the next set and waits for the device: its duration is end-to-end latency."""
    rotation = itertools.cycle(argument_sets)
    wait = torch.cuda.synchronize if on_gpu(argument_sets[0]) else lambda: None

    def call():
        fn(*next(rotation))
        wait()

    return call


def scratch_bytes(fn: Callable, args: tuple) -> int | None:
    """The peak of device memory during one call, beyond its inputs and outputs."""
    if not on_gpu(args):
        return None
    gc.disable()  # older tensors collected during the call would count as scratch
    try:
        torch.cuda.reset_peak_memory_stats()
        _outputs = fn(*args)
        stats = torch.cuda.memory_stats()
    finally:
        gc.enable()
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(fn, argument_sets):
    # Not torch.cuda.graph, which empties the allocator's cache on every entry.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        for _ in range(2):  # compilation, tuning and autograd's set-up must be over before the capture
            fn(*argument_sets[0])
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            outputs = [fn(*args) for args in argument_sets]
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, outputs


def _release_memory_if_low():
    # Each graph has a pool of its own, which stays reserved after the graph is gone.
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    if torch.cuda.memory_reserved() > RESERVED_SHARE * total:
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(0.5)  # whatever is timed straight after a release runs about 15% slower
