"""Waiting for the program to start its device."""

from collections.abc import Callable

import torch


def defer_until_cuda_starts(function: Callable[[], None]) -> bool:
    """Have `function` called at the program's first use of a GPU. Returns False if there is none to wait for.

    Starting CUDA fixes which devices are visible, and makes it unusable in forked children.
    """
    # Unlike `is_available`, `device_count` asks the management library, which starts nothing.
    if not hasattr(torch.cuda, "_lazy_call") or torch.cuda.is_initialized() or not torch.cuda.device_count():
        return False
    torch.cuda._lazy_call(function)
    return True


def defer_until_device_starts(device_type: str, function: Callable[[], None]) -> None:
    """Likewise for any accelerator, even one that is not visible yet. One that cannot wait is started now."""
    if defer := getattr(getattr(torch, device_type, None), "_lazy_call", None):
        defer(function)
    else:
        function()
