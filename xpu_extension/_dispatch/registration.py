"""One reference-counted registration of the overrides for each dispatch key."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._compat.torch_api import destroy_library, forget_dispatch, has_kernel, hide_from_dynamo, is_only_thread
from .._launchers import choice
from .._launchers.choice import Launcher, choose_launcher
from .._launchers.shortcuts import SHORTCUTS, Shortcut
from .._runtime import blocks
from .._runtime.backend import Backend
from .._runtime.blocks import Block
from .._runtime.selection import forget_names

if TYPE_CHECKING:
    from .._launchers.cpp_build import BackgroundBuild
    from ..ops.core.registry import Op


class _Library(NamedTuple):
    handle: torch.library.Library
    ops: Sequence[Op]
    shortcuts: Sequence[Shortcut]


@dataclass(slots=True)
class _Registration:
    launcher: Launcher
    libraries: list[_Library]
    users: set[Block] = field(default_factory=set)


_lock = threading.RLock()
_registrations: dict[Backend, _Registration] = {}
_standalone: dict[Backend, _Registration] = {}
_decompositions: list[torch.library.Library] = []
_with_kernel: set[tuple[str, str, str]] = set()
"""Asking the dispatcher again for each outermost block would be a large part of its cost."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def acquire(block: Block) -> None:
    """Have a launcher serve the block."""
    assert block.backend
    launcher = launcher_for(block.backend, block.strict)
    with _lock:
        if block.backend not in _registrations:
            from ..ops import OPS

            ops = [op for op in OPS.values() if _reaches(op, launcher)]
            _registrations[block.backend] = _registered(
                launcher, ops, [one for one in SHORTCUTS if one.overload in OPS]
            )
        registration = _registrations[block.backend]
        block.tallies.append(registration.launcher.attach(block))
        registration.users.add(block)


def release(block: Block) -> None:
    """Removing a kernel while another thread dispatches its op is a race, so then the overrides stay, turned off."""
    if block.backend is None:
        return
    with _lock:
        registration = _registrations[block.backend]
        registration.users.remove(block)
        if not registration.users and is_only_thread():
            _destroy(_registrations.pop(block.backend).libraries)


def set_default(block: Block) -> None:
    with _lock:
        for registration in _registrations.values():
            registration.launcher.set_default(block)
        release(blocks.swap_default(block))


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
            if any(one.overload == overload for library in registration.libraries for one in library.ops):
                registration.launcher.update(overload)
            elif op is not None and _reaches(op, registration.launcher):
                registration.libraries += _install(registration.launcher, [op])


def serve_standalone_ops(backend: Backend) -> None:
    """On a GPU these run their kernels with or without a block, so they are installed for good."""
    from ..ops import OPS

    launcher = launcher_for(backend, strict=False)
    with _lock:
        if backend not in _standalone:
            _standalone[backend] = _registered(launcher, [op for op in OPS.values() if op.standalone])


def serves_standalone_ops(backend: Backend) -> bool:
    return backend in _standalone


def launcher_for(backend: Backend, strict: bool) -> Launcher:
    """Call this without the lock, since it may take a build."""
    for registrations in (_standalone, _registrations):
        if (known := registrations.get(backend)) and (hand_over := getattr(known.launcher, "after_hit", None)):
            hand_over()
    return known.launcher if known else choose_launcher(backend, strict)


def _registered(launcher: Any, ops: Sequence[Op], shortcuts: Sequence[Shortcut] = ()) -> _Registration:
    registration = _Registration(launcher, _install(launcher, ops, shortcuts))
    if launcher is choice.stand_in(launcher.backend) and (build := choice.background_build()):
        launcher.after_hit = functools.partial(_hand_over, launcher, build)
    return registration


def _hand_over(stand_in: Any, build: BackgroundBuild) -> None:
    """Once it is built, the C++ launcher's kernels go on top of the stand-in's, in which other threads may still be."""
    if build.is_running():
        return
    stand_in.after_hit = None
    successor = choose_launcher(stand_in.backend, False)
    with _lock:
        for registration in (*_standalone.values(), *_registrations.values()):
            if registration.launcher is not stand_in or successor.name != "cpp":
                continue
            for block in registration.users:
                block.tallies.append(successor.attach(block))
            if blocks.default() in registration.users:
                successor.set_default(blocks.default())
            for handle, ops, shortcuts in registration.libraries:
                successor.install(ops, shortcuts, handle, over=stand_in)  # type: ignore[call-arg]
            registration.launcher = successor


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
    libraries: list[_Library] = []
    try:
        for namespace in {op.namespace for op in ops}:
            handle, chosen = torch.library.Library(namespace, "IMPL"), [op for op in ops if op.namespace == namespace]
            libraries.append(library := _Library(handle, chosen, shortcuts if namespace == "aten" else ()))
            launcher.install(chosen, library.shortcuts, handle)
    except BaseException:
        _destroy(libraries)
        raise
    return libraries


def _destroy(libraries: Iterable[_Library]) -> None:
    for handle, ops, shortcuts in libraries:
        destroy_library(handle)
        forget_dispatch(handle.ns, [*[op.overload for op in ops], *[shortcut.composite for shortcut in shortcuts]])
