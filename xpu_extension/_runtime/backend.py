"""Finding the device whose tensors are served, and describing it to the planners."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .._base.errors import describe, warn_once
from .._base.garbage import without_collections
from .._compat.torch_api import dispatch_key_of
from .._compat.triton_startup import begin_startup
from . import blocks, budget

if TYPE_CHECKING:
    from ..ops.core.plan import Device


class Unavailable(Exception):
    """No Triton kernel can run. The message is the cause."""

    @property
    def consequence(self) -> str:
        return f"{self}, so everything runs on PyTorch's own kernels"


@dataclass(frozen=True, eq=False)
class Backend:
    type: str
    dispatch_key: str
    interpreted: bool


def device_type(device: str | torch.device | None) -> str | None:
    if device is None:
        return None
    try:
        chosen = torch.device(device).type
    except (RuntimeError, TypeError):
        chosen = None
    if chosen in (None, "meta"):
        raise ValueError(f"device must be a device type such as 'cuda' or 'cpu', not {device!r}")
    return chosen


def choose_backend(requested: str | None) -> Backend:
    backend = _find_backend(requested)
    if isinstance(backend, str):
        raise Unavailable(backend)
    return backend


@functools.cache
@without_collections()
def _find_backend(requested: str | None) -> Backend | str:
    accelerator = None if requested == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        begin_startup()
    from ..ops.core.language import IMPORT_ERROR, MissingSource

    if isinstance(IMPORT_ERROR, MissingSource):
        return str(IMPORT_ERROR)
    if IMPORT_ERROR is not None:
        return f"Triton cannot be imported ({describe(IMPORT_ERROR)})"
    if accelerator is None and requested in (None, "cpu"):
        return _interpreter(asked_for=requested == "cpu")
    if accelerator is None or requested not in (None, accelerator.type):
        return f"PyTorch finds no {requested} device"
    try:
        from .._compat.triton_api import driven_device_type

        driven = driven_device_type()
    except Exception as error:
        return f"Triton cannot drive the {accelerator.type} device ({describe(error)})"
    if driven != accelerator.type:
        return f"Triton drives {driven} devices, but PyTorch's accelerator is {accelerator.type}"
    return _backends.setdefault(driven, Backend(driven, dispatch_key_of(driven), interpreted=False))


_backends = {"cpu": Backend("cpu", "CPU", interpreted=True)}


def _interpreter(asked_for: bool) -> Backend | str:
    try:
        from .._compat import triton_interpreter, triton_libdevice  # noqa: F401
    except Exception as error:
        return f"Triton's interpreter cannot be imported ({describe(error)})"
    triton_libdevice.without_overrides = blocks.turned_off
    if not asked_for:
        warn_once(
            "no GPU was found, so kernels run on CPU tensors in Triton's interpreter. This is for checking, not for "
            f"speed. Calls go to PyTorch past {budget.MAX_ELEMENTS:,} elements, and once the interpreter has taken "
            f"{budget.BLOCK_SECONDS:g} s in a block or {budget.PROCESS_SECONDS:g} s in all. "
            'Pass device="cpu" to lift the limits and this warning.'
        )
    return _backends["cpu"]


@functools.cache
def describe_device(device: torch.device) -> Device:
    from .._compat.triton_api import device_limits, launch_limits
    from ..ops.core.plan import TYPE_NAMES, Device

    if device.type == "cpu":
        # Small, so that small tensors reach the same loops and splits as large ones do on a GPU.
        return Device("cpu", multiprocessors=4, warp_size=32, shared_bytes=2**16)
    properties = torch.get_device_module(device).get_device_properties(device)
    missing = set() if getattr(properties, "has_fp64", True) else {torch.float64}
    with torch.accelerator.device_index(device.index):
        dtypes = frozenset(TYPE_NAMES.keys() - missing)
        return Device(device.type, *device_limits(device.index), dtypes, *launch_limits(device.index))
