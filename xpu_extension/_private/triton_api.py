"""Triton's driver and compiler."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver

from .._launchers.variant import Variant, kinds, leaves, nest
from ..ops.plan import TYPE_NAMES, Kind

LOCK = threading.RLock()
"""Held to compile and to interpret: the interpreter rewires `triton.language` while it runs."""

os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_compiled: dict[tuple[Variant, Any], Any] = {}


def driven_device_type() -> str:
    """Starts the driver, which needs a C compiler the first time."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, which turns Triton's compiler off")
    with LOCK:
        return driver.active.get_active_torch_device().type


@functools.cache
def device_limits(index: int) -> tuple[int, int, int]:
    """Multiprocessors, warp size and bytes of on-chip memory of the current device, whose index is given."""
    properties = driver.active.utils.get_device_properties(index)
    return (
        properties["multiprocessor_count"],
        driver.active.get_current_target().warp_size,
        properties["max_shared_mem"],
    )


def constant(value: Any) -> Any:
    return tl.str_to_ty(TYPE_NAMES[value], None) if isinstance(value, torch.dtype) else value


def compile_variant(variant: Variant, target: Any) -> Any:
    """Needs no device. A failure is remembered too, so that each new shape does not repeat it."""
    with LOCK:
        if (variant, target) not in _compiled:
            try:
                _compiled[variant, target] = _compile(variant, target)
            except Exception as error:
                _compiled[variant, target] = error
        compiled = _compiled[variant, target]
    if isinstance(compiled, Exception):
        raise compiled.with_traceback(None)
    return compiled


def _compile(variant: Variant, target: Any) -> Any:
    types, constants, attributes = [], {}, {}
    for path, item in leaves(variant.parameters):
        types.append(item.type if isinstance(item, Kind) else "constexpr")
        if not isinstance(item, Kind):
            constants[path] = constant(item)
        elif item.divisor > 1:
            attributes[path] = [["tt.divisibility", item.divisor]]
    signature = dict(zip(variant.kernel.arg_names, nest(variant.parameters, iter(types)), strict=True))
    options = {"num_warps": variant.warps, "num_stages": 1, "enable_fp_fusion": variant.fuse_multiply_add}
    return triton.compile(ASTSource(variant.kernel, signature, constants, attributes), target, options)


def compile_for_device(variant: Variant, index: int) -> Any:
    with torch.accelerator.device_index(index):
        return compile_variant(variant, driver.active.get_current_target())


def load_function(compiled: Any, index: int) -> Any:
    """The driver's handle of the kernel on one device."""
    with LOCK, torch.accelerator.device_index(index):
        shared, limit = compiled.metadata.shared, device_limits(index)[2]
        if shared > limit:
            raise triton.OutOfResources(shared, limit, "shared memory")
        return driver.active.utils.load_binary(compiled.name, compiled.kernel, shared, index)[1]


class DeviceKernel:
    """A variant loaded on one device. `launch` takes flat arguments, and needs that device to be the current one."""

    def __init__(self, variant: Variant, index: int) -> None:
        self._variant, self._index = variant, index
        self._compiled = compile_for_device(variant, index)
        self._stream = driver.active.get_current_stream
        self._raw: Any = None
        try:
            self._function = load_function(self._compiled, index)
            self._metadata = self._compiled.packed_metadata
            flat = ASTSource(variant.kernel, {f"_{i}": kind.type for i, kind in enumerate(kinds(variant))})
            with LOCK:
                self._raw = driver.active.launcher_cls(flat, self._compiled.metadata)
        except (AttributeError, TypeError):
            self._use_public_launch()

    def launch(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        if self._raw is not None:
            try:
                self._raw(
                    *grid, self._stream(self._index), self._function, self._metadata, None, None, None, *arguments
                )
                return
            except TypeError:
                self._use_public_launch()
        values = iter(arguments)
        filled = (next(values) if isinstance(item, Kind) else item for _, item in leaves(self._variant.parameters))
        self._compiled[grid](*nest(self._variant.parameters, filled))

    def _use_public_launch(self) -> None:
        # A compiled kernel loads itself on one device only, so this takes a copy of its own.
        with LOCK, torch.accelerator.device_index(self._index):
            self._compiled = _compile(self._variant, driver.active.get_current_target())
            self._compiled[1, 1, 1]
        self._raw = None
