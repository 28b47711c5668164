"""Triton's driver: the device, and loading a kernel on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime import driver

from .._base.errors import is_transient
from ..ops.core.plan import Device, Kind
from ..ops.core.variant import Variant, kinds, leaves, nest
from .triton_compiler import alone, beside_others, run_compiler
from .triton_jobs import compile_variant
from .triton_startup import finish_startup

_MAX_PROGRAMS = {"npu": 65535}
"""By back end, since no driver reports it."""


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir)


def driven_device_type() -> str:
    """Starts the driver, which needs a C compiler the first time."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, which turns Triton's compiler off")
    finish_startup("driver")
    with alone():
        return driver.active.get_active_torch_device().type


def driven_target() -> str:
    """The name of Triton's back end, such as "cuda" or "hip"."""
    return driver.active.get_current_target().backend


@functools.cache
def device_limits(index: int) -> tuple[int, int, int]:
    """Multiprocessors, warp size and bytes of on-chip memory of the current device, whose index is given."""
    properties = driver.active.utils.get_device_properties(index)
    # Ascend has cores in place of multiprocessors, and no warps. Both numbers only size tiles and grids.
    cores = [properties.get(name) for name in ("multiprocessor_count", "num_vectorcore", "num_aicore")]
    warp_size = driver.active.get_current_target().warp_size or 32
    return next(filter(None, cores), 1), warp_size, properties["max_shared_mem"]


def launch_limits(index: int) -> tuple[int, int]:
    """Threads in a program and programs in a grid, likewise."""
    threads = driver.active.utils.get_device_properties(index).get("max_work_group_size") or Device.max_threads
    return min(threads, Device.max_threads), _MAX_PROGRAMS.get(driven_target(), Device.max_programs)


def target_of(index: int) -> Any:
    with torch.accelerator.device_index(index):
        return driver.active.get_current_target()


def compile_for_device(variant: Variant, index: int) -> Any:
    return compile_variant(variant, target_of(index))


def require_room(compiled: Any, limit: int) -> None:
    if compiled.metadata.shared > limit:
        raise triton.OutOfResources(compiled.metadata.shared, limit, "shared memory")


def load_function(compiled: Any, index: int) -> Any:
    """The driver's handle of the kernel on one device."""
    with torch.accelerator.device_index(index):
        require_room(compiled, device_limits(index)[2])
        return driver.active.utils.load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, index)[1]


class Kernel(NamedTuple):
    """Run as `launch(*grid, stream(device index), *prefix, *flat arguments)`, with its device the current one."""

    launch: Callable[..., None]
    stream: Callable[[int], Any]
    prefix: tuple[Any, ...]


def stream_reader() -> Callable[[int], Any]:
    return driver.active.get_current_stream


def load_kernel(variant: Variant, index: int) -> Kernel:
    """The most direct way to launch that this Triton accepts."""
    compiled, stream = compile_for_device(variant, index), stream_reader()
    types = [kind.type for kind in kinds(variant)]
    with beside_others(), torch.accelerator.device_index(index):
        with _passing_over_a_mismatch():
            # Intel's and Ascend's drivers load a kernel by other arguments, and submit even an empty grid.
            if driven_target() in ("cuda", "hip"):
                prefix = load_function(compiled, index), compiled.packed_metadata, None, None, None
                flat = ASTSource(variant.kernel, {f"_{position}": name for position, name in enumerate(types)})
                launch = driver.active.launcher_cls(flat, compiled.metadata)
                # An empty grid runs nothing, but still checks the arguments.
                launch(0, 0, 0, stream(index), *prefix, *[0.0 if name[0] == "f" else 0 for name in types])
                return Kernel(launch, stream, prefix)
        # A compiled kernel loads itself on one device only, so this takes a copy of its own.
        compiled = run_compiler(variant, driver.active.get_current_target())
        compiled[1, 1, 1]
    items = [item for _, item in leaves(variant.parameters)]

    def public_launch(x: int, y: int, z: int, stream: Any, *words: Any) -> None:
        remaining = iter(words)
        filled = (next(remaining) if isinstance(item, Kind) else item for item in items)
        compiled[x, y, z](*nest(variant.parameters, filled))

    return Kernel(public_launch, stream, ())


@contextlib.contextmanager
def _passing_over_a_mismatch() -> Iterator[None]:
    """A private interface may refuse us with any error. If the kernel is at fault, the public launch says so."""
    try:
        yield
    except Exception as error:
        if is_transient(error):
            raise


def is_plain_nvidia(compiled: Any) -> bool:
    """Whether a bare `cuLaunchKernel` is all that the kernel needs."""
    metadata = compiled.metadata
    extras = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
    plain = getattr(metadata, "num_ctas", 1) == 1 and not any(getattr(metadata, name, 0) for name in extras)
    return plain and metadata.target.backend == "cuda"
