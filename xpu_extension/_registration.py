"""One reference-counted registration of the overrides for each dispatch key."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass

import torch

from ._backend import Backend
from ._launchers.choice import Launcher, choose_launcher
from ._private.torch_api import destroy_library, is_only_thread


@dataclass(slots=True)
class _Registration:
    launcher: Launcher
    library: torch.library.Library
    users: int = 0


_lock = threading.RLock()
_registrations: dict[Backend, _Registration] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def acquire(backend: Backend, strict: bool) -> Launcher:
    """Returns the launcher that is installed."""
    # Chosen outside the lock, since it may take a build.
    known = _registrations.get(backend)
    launcher = known.launcher if known else choose_launcher(backend, strict)
    with _lock:
        registration = _registrations.get(backend) or _register(backend, launcher)
        registration.users += 1
        return registration.launcher


def release(backend: Backend) -> None:
    """Removing a kernel while another thread dispatches its op is a race, so then the overrides stay, turned off."""
    with _lock:
        registration = _registrations[backend]
        registration.users -= 1
        if not registration.users and is_only_thread():
            destroy_library(_registrations.pop(backend).library)


def launchers() -> list[Launcher]:
    with _lock:
        return [registration.launcher for registration in _registrations.values()]


def _register(backend: Backend, launcher: Launcher) -> _Registration:
    library = torch.library.Library("aten", "IMPL")
    try:
        launcher.install(library)
    except BaseException:
        destroy_library(library)
        raise
    return _registrations.setdefault(backend, _Registration(launcher, library))
