"""Launching through NVIDIA's driver itself, which spares compiling one of Triton's launch stubs for each kernel."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch

from .._compat import triton_api
from ..ops.core.variant import Variant, kinds

_SLOTS = 1024
"""A kernel's parameters take at most 4 KB."""
_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}
_SCRATCH_POINTERS = "32x"
"""Triton appends some, which these kernels never use."""


class Function(NamedTuple):
    handle: int
    threads: int
    shared_bytes: int


class CudaDriver:
    def __init__(self) -> None:
        self._cuda = cuda = ctypes.CDLL("libcuda.so.1")
        runtime = ctypes.CDLL("libtorch_cuda.so")  # PyTorch has loaded it, from wherever it keeps it
        stream = runtime.aoti_torch_get_current_cuda_stream
        self.addresses = addresses_of(
            cuda.cuLaunchKernel, stream, cuda.cuCtxGetCurrent, cuda.cuCtxSetCurrent, cuda.cuGetErrorString
        )
        self.context = functools.cache(self._context)
        self.function = functools.cache(self._function)

    def _context(self, index: int) -> int:
        device, context = c_int(), c_void_p()
        error = self._cuda.cuDeviceGet(ctypes.byref(device), index)
        if error or self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) or not context.value:
            raise RuntimeError(f"CUDA device {index} has no context")
        return context.value

    def _function(self, variant: Variant, index: int) -> Function:
        compiled = triton_api.compile_for_device(variant, index)
        if not triton_api.is_plain_nvidia(compiled):
            raise RuntimeError(f"{compiled.name} needs launch features that only the Python launcher has")
        metadata = compiled.metadata
        return Function(
            triton_api.load_function(compiled, index), metadata.num_warps * metadata.target.warp_size, metadata.shared
        )


shared_driver = functools.cache(CudaDriver)


def addresses_of(*functions: Any) -> list[Any]:
    """In the order of `Driver` in csrc/plan.h."""
    return [ctypes.cast(function, c_void_p).value for function in functions]


def nvidia_obstacle() -> str | None:
    """Other vendors' chips also call themselves "cuda" in PyTorch."""
    if (target := triton_api.driven_target()) != "cuda" or not torch.version.cuda:
        return f"it launches on NVIDIA GPUs only, and Triton's back end is {target!r}"
    return None


class _Parameters(threading.local):
    def __init__(self) -> None:
        words = (c_int64 * _SLOTS)()
        start = ctypes.addressof(words)
        self.words_and_pointers = words, (c_void_p * _SLOTS)(*range(start, start + 8 * _SLOTS, 8))


_parameters = _Parameters()


def direct_launch(driver: CudaDriver, variant: Variant, index: int) -> Callable[..., None]:
    """Takes the grid, the stream and the flat arguments. This mirrors `Plan::run` in csrc/plan.h."""
    handle, threads, shared_bytes = driver.function(variant, index)
    pack = struct.Struct(
        "".join([_FORMATS.get(kind.type, "Q") for kind in kinds(variant)]) + _SCRATCH_POINTERS
    ).pack_into
    addresses: Sequence[int] = driver.addresses
    run: Any = ctypes.CFUNCTYPE(c_int)(addresses[0])
    run.argtypes, function = None, c_void_p(handle)  # converting by declared types would take longer than the launch

    def launch(x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
        words, pointers = _parameters.words_and_pointers
        pack(words, 0, *arguments)
        while error := run(function, x, y, z, threads, 1, 1, shared_bytes, c_void_p(stream), pointers, None):
            if not _gains_context(driver, index):
                break
        if error:
            ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(addresses[4])(error, text := c_char_p())
            reason = (text.value or b"unknown").decode()
            raise RuntimeError(f"xpu_extension: a kernel launch failed with CUDA error {error}: {reason}")

    return launch


def _gains_context(driver: CudaDriver, index: int) -> bool:
    """A thread has none until it has called the CUDA runtime, which a cached allocation does not."""
    get, put = [ctypes.CFUNCTYPE(c_int, c_void_p)(address) for address in driver.addresses[2:4]]
    if get(ctypes.byref(current := c_void_p())) or current.value or put(driver.context(index)):
        return False
    return not get(ctypes.byref(current)) and bool(current.value)
