"""One reference-counted registration of the overrides for each dispatch key."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections import Counter
from typing import TYPE_CHECKING

import torch

from ._private.torch_api import destroy_library, is_only_thread

if TYPE_CHECKING:
    from ._backend import Backend
    from ._override import Override

_lock = threading.RLock()
_users: Counter[Backend] = Counter()
_libraries: dict[Backend, torch.library.Library] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def acquire(backend: Backend) -> None:
    with _lock:
        if backend not in _libraries:
            _libraries[backend] = _install(backend)
        _users[backend] += 1


def release(backend: Backend) -> None:
    """Removing a kernel while another thread dispatches its op is a race, so then the overrides stay, turned off."""
    with _lock:
        _users[backend] -= 1
        if not _users[backend] and is_only_thread():
            destroy_library(_libraries.pop(backend))


@functools.cache
def overrides_of(backend: Backend) -> list[Override]:
    """These outlive a registration, and so do the plans that they hold."""
    from ._override import Override
    from .ops import OPS

    return [Override(op, backend) for op in OPS.values()]


def _install(backend: Backend) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators", UserWarning)
            for override in overrides_of(backend):
                override.install(library)
    except BaseException:
        destroy_library(library)
        raise
    return library
