"""Triton's driver and compiler."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver

from .._base.errors import is_transient
from .._base.progress import status
from ..ops.core.plan import TYPE_NAMES, Device, Kind, TargetFlag
from ..ops.core.variant import Variant, kinds, leaves, nest

LOCK = threading.RLock()
"""Held to compile and to interpret: the interpreter rewires `triton.language` while it runs."""

os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_compiled: dict[tuple[Variant, str], Any] = {}

QUIET_SECONDS = 2.0
"""Compiling shows progress after this long in all, which loading from Triton's cache seldom takes."""
_compile_seconds = 0.0

_MAX_PROGRAMS = {"npu": 65535}
"""By back end, since no driver reports it."""


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir)


def driven_device_type() -> str:
    """Starts the driver, which needs a C compiler the first time."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, which turns Triton's compiler off")
    with LOCK:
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


def constant(value: Any, backend: str | None = None) -> Any:
    if value is TargetFlag.MAY_DROP_VOLATILE:
        return backend != "cuda"
    return tl.str_to_ty(TYPE_NAMES[value], None) if isinstance(value, torch.dtype) else value


def compile_variant(variant: Variant, target: Any) -> Any:
    """Needs no device. A lasting failure is remembered too, so that each new shape does not repeat it."""
    key = variant, repr(target)  # Intel's target holds a dict, and cannot be hashed
    with LOCK:
        if key not in _compiled:
            try:
                with _showing_progress(variant):
                    _compiled[key] = _compile(variant, target)
            except Exception as error:
                if is_transient(error):
                    raise
                _compiled[key] = error
        compiled = _compiled[key]
    if isinstance(compiled, Exception):
        raise compiled.with_traceback(None)
    return compiled


def compile_side_by_side(variants: Sequence[Variant], index: int) -> list[Exception | None]:
    """For that device, in threads, since most of a compilation runs without the GIL. Returns each one's failure."""
    with LOCK, torch.accelerator.device_index(index):
        target, limit = driver.active.get_current_target(), device_limits(index)[2]
        missing = [variant for variant in dict.fromkeys(variants) if (variant, repr(target)) not in _compiled]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, status("compiling a graph's kernels") as show:
            futures = {variant: pool.submit(_compile, variant, target) for variant in missing}
            for done, (variant, future) in enumerate(futures.items()):
                show(f"{done} of {len(futures)}")
                if is_transient(error := future.exception()):
                    raise error  # type: ignore[misc]
                _compiled[variant, repr(target)] = error or future.result()
        found = [_compiled[variant, repr(target)] for variant in variants]
    return [one if isinstance(one, Exception) else _too_large(one, limit) for one in found]


def _too_large(compiled: Any, limit: int) -> Exception | None:
    shared = compiled.metadata.shared
    return triton.OutOfResources(shared, limit, "shared memory") if shared > limit else None


@contextlib.contextmanager
def _showing_progress(variant: Variant) -> Iterator[None]:
    global _compile_seconds
    start, text = time.monotonic(), f"compiling kernel {len(_compiled) + 1}, {variant.kernel.__name__}"
    with status(text) if _compile_seconds >= QUIET_SECONDS else contextlib.nullcontext():
        yield
    _compile_seconds += time.monotonic() - start


def _compile(variant: Variant, target: Any) -> Any:
    types, constants, attributes = [], {}, {}
    for path, item in leaves(variant.parameters):
        types.append(item.type if isinstance(item, Kind) else "constexpr")
        if not isinstance(item, Kind):
            constants[path] = constant(item, target.backend)
        elif item.divisor > 1:
            attributes[path] = [["tt.divisibility", item.divisor]]
    signature = dict(zip(variant.kernel.arg_names, nest(variant.parameters, iter(types)), strict=True))
    options = {"num_warps": variant.warps, "num_stages": 1, "enable_fp_fusion": variant.fuse_multiply_add}
    options |= getattr(variant.kernel, "compiler_options", {})
    return triton.compile(ASTSource(variant.kernel, signature, constants, attributes), target, options)


def compile_for_device(variant: Variant, index: int) -> Any:
    with torch.accelerator.device_index(index):
        return compile_variant(variant, driver.active.get_current_target())


def load_function(compiled: Any, index: int) -> Any:
    """The driver's handle of the kernel on one device."""
    with LOCK, torch.accelerator.device_index(index):
        if error := _too_large(compiled, device_limits(index)[2]):
            raise error
        return driver.active.utils.load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, index)[1]


class Kernel(NamedTuple):
    """Run as `launch(*grid, stream(device index), *prefix, *flat arguments)`, with its device the current one."""

    launch: Callable[..., None]
    stream: Callable[[int], Any]
    prefix: tuple[Any, ...]


def load_kernel(variant: Variant, index: int) -> Kernel:
    """The most direct way to launch that this Triton accepts."""
    compiled, stream = compile_for_device(variant, index), driver.active.get_current_stream
    types = [kind.type for kind in kinds(variant)]
    with LOCK, torch.accelerator.device_index(index):
        with _passing_over_a_mismatch():
            for launch, prefix in _private_launches(variant, compiled, types, index):
                with _passing_over_a_mismatch():
                    # An empty grid runs nothing, but still checks the arguments.
                    launch(0, 0, 0, stream(index), *prefix, *[0.0 if name[0] == "f" else 0 for name in types])
                    return Kernel(launch, stream, prefix)
        # A compiled kernel loads itself on one device only, so this takes a copy of its own.
        compiled = _compile(variant, driver.active.get_current_target())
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


def _private_launches(
    variant: Variant, compiled: Any, types: Sequence[str], index: int
) -> Iterator[tuple[Callable[..., None], tuple[Any, ...]]]:
    if driven_target() not in ("cuda", "hip"):
        return  # Intel's and Ascend's drivers load a kernel by other arguments, and submit even an empty grid
    function = load_function(compiled, index)
    flat = ASTSource(variant.kernel, {f"_{position}": name for position, name in enumerate(types)})
    launcher = driver.active.launcher_cls(flat, compiled.metadata)
    metadata_and_hooks = compiled.packed_metadata, None, None, None
    if is_plain_nvidia(compiled) and triton.__version__.startswith("3.6."):
        # The launcher object's own work is for scratch memory and launch attributes, which this kernel lacks.
        yield launcher.launch, (function, False, False, None, None, *metadata_and_hooks)
    yield launcher, (function, *metadata_and_hooks)


def is_plain_nvidia(compiled: Any) -> bool:
    """Whether a bare `cuLaunchKernel` is all that the kernel needs."""
    metadata = compiled.metadata
    extras = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
    plain = getattr(metadata, "num_ctas", 1) == 1 and not any(getattr(metadata, name, 0) for name in extras)
    return plain and metadata.target.backend == "cuda"
