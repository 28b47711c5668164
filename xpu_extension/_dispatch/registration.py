"""One reference-counted registration of the overrides for each dispatch key."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._compat.torch_api import destroy_library, forget_dispatch, has_kernel, hide_from_dynamo, is_only_thread
from .._launchers.choice import Launcher, choose_launcher
from .._runtime.backend import Backend
from .._runtime.selection import forget_names
from .shortcuts import SHORTCUTS, Shortcut

if TYPE_CHECKING:
    from ..ops.core.registry import Op


class _Library(NamedTuple):
    handle: torch.library.Library
    overloads: list[str]


@dataclass(slots=True)
class _Registration:
    launcher: Launcher
    libraries: list[_Library]
    users: int = 0


_lock = threading.RLock()
_registrations: dict[Backend, _Registration] = {}
_standalone: dict[Backend, list[_Library]] = {}
_decompositions: list[torch.library.Library] = []
_with_kernel: set[tuple[str, str, str]] = set()
"""Asking the dispatcher again for each outermost block would be a large part of its cost."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def acquire(backend: Backend, strict: bool) -> Launcher:
    """Returns the launcher that is installed."""
    launcher = launcher_for(backend, strict)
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
            _destroy(_registrations.pop(backend).libraries)


def launchers() -> list[Launcher]:
    with _lock:
        return [registration.launcher for registration in _registrations.values()]


def replace_op(overload: str, op: Op | None) -> None:
    """Change what serves an overload, in open blocks too. None leaves it to PyTorch."""
    from ..ops import OPS

    with _lock:
        if op is None:
            del OPS[overload]
        else:
            OPS[overload] = op
        forget_names()
        for registration in _registrations.values():
            if any(overload in library.overloads for library in registration.libraries):
                registration.launcher.update(overload)
            elif op is not None and _reaches(op, registration.launcher):
                registration.libraries += _install(registration.launcher, [op])


def serve_standalone_ops(backend: Backend) -> None:
    """On a GPU these run their kernels with or without a block, so they are installed for good."""
    from ..ops import OPS

    launcher = launcher_for(backend, strict=False)
    with _lock:
        if backend not in _standalone:
            _standalone[backend] = _install(launcher, [op for op in OPS.values() if op.standalone])


def serves_standalone_ops(backend: Backend) -> bool:
    return backend in _standalone


def launcher_for(backend: Backend, strict: bool) -> Launcher:
    """Call this without the lock, since it may take a build."""
    known = _registrations.get(backend)
    return known.launcher if known else choose_launcher(backend, strict)


def _register(backend: Backend, launcher: Launcher) -> _Registration:
    from ..ops import OPS

    ops = [op for op in OPS.values() if _reaches(op, launcher)]
    registration = _registrations[backend] = _Registration(launcher, _install(launcher, ops, SHORTCUTS))
    return registration


def _reaches(op: Op, launcher: Launcher) -> bool:
    """An op that PyTorch has no kernel for on this device, such as cuDNN's on the CPU, is never called there."""
    backend = launcher.backend
    if (op.standalone and not backend.interpreted) or (op.screen and not launcher.screens):
        return False
    place = op.namespace, op.overload, backend.dispatch_key
    if place in _with_kernel or has_kernel(*place):
        _with_kernel.add(place)
        return True
    if op.decomposition is not None:
        # A backward pass may need it long after the last block, so it is never removed.
        _decompositions.append(torch.library.Library(op.namespace, "IMPL"))
        _decompositions[-1].impl(op.overload, hide_from_dynamo(op.decomposition), backend.dispatch_key)
    return op.decomposition is not None


def _install(launcher: Launcher, ops: Sequence[Op], shortcuts: Sequence[Shortcut] = ()) -> list[_Library]:
    libraries = {name: _Library(torch.library.Library(name, "IMPL"), []) for name in {op.namespace for op in ops}}
    try:
        for namespace, library in libraries.items():
            chosen = [op for op in ops if op.namespace == namespace]
            library.overloads.extend([op.overload for op in chosen])
            launcher.install(chosen, library.handle)
        for shortcut in shortcuts:
            libraries["aten"].overloads.append(shortcut.composite)
            shortcut.install(libraries["aten"].handle, launcher.backend)
    except BaseException:
        _destroy(libraries.values())
        raise
    return list(libraries.values())


def _destroy(libraries: Iterable[_Library]) -> None:
    for handle, overloads in libraries:
        destroy_library(handle)
        forget_dispatch(handle.ns, overloads)
