"""What the C++ launcher needs from NVIDIA's driver."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

from .._compat import triton_api
from ..ops.core.variant import Variant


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
        device, context = ctypes.c_int(), ctypes.c_void_p()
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


def addresses_of(*functions: Any) -> list[int | None]:
    """In the order of `Driver` in csrc/plan.h."""
    return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
