"""Which launcher serves a backend."""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

from .._base.errors import StrictError, describe, warn_once
from .._runtime.backend import Backend
from .._runtime.blocks import Block
from .._runtime.report import Totals
from . import cpp_build
from .shortcuts import Shortcut

if TYPE_CHECKING:
    from ..ops.core.plan import Plan
    from ..ops.core.registry import Op
    from .python import PythonLauncher

VARIABLE = "XPU_EXTENSION_LAUNCHER"

_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _lock.release() if _lock.locked() else None)

GraphPlanner = Callable[[list[Any]], tuple[Any, "Plan | None", torch.device]]
"""From the inputs of a piece of a compiled graph to a note of its own, a plan that owns them if any, and its device."""

GraphRunner = Callable[[list[Any]], tuple[Any, list[Any] | None]]
"""Returns the note, and the results if a plan ran, which empties the list. No note means an input of no plain type."""


class Contexts:
    of: Callable[[Any], int | None] = staticmethod(lambda x: None)
    """`plain_context` of csrc/eager.h, once that is loaded."""


class Launcher(Protocol):
    name: str
    backend: Backend
    screens: bool
    """Whether it takes the ops that have a `screen`, most of whose calls it has to pass on at next to no cost."""
    overrides: dict[str, Any]
    """By overload. These outlive a registration, and so do the plans that they hold."""

    def install(self, ops: Sequence[Op], shortcuts: Sequence[Shortcut], library: torch.library.Library) -> None: ...

    def update(self, overload: str) -> None:
        """Follow a change in the registry."""

    def attach(self, block: Block) -> Totals:
        """Prepare to serve the block. Returns what reads its counts."""

    def set_default(self, block: Block) -> None: ...

    def graph_runner(self, planner: GraphPlanner) -> GraphRunner: ...


def choose_launcher(backend: Backend, strict: bool = False) -> Launcher:
    """While the C++ launcher is being built, a stand-in serves. Only a program that forces the choice waits."""
    forced = os.environ.get(VARIABLE) or None
    if forced not in (None, "python", "cpp"):
        raise ValueError(f"{VARIABLE} must be 'python' or 'cpp', not {forced!r}")
    if forced != "python" and not backend.interpreted:
        with _lock:
            build = None if forced else background_build()
            if build and build.is_running():
                return stand_in(backend)
            launcher = (build and build.failure) or _cpp_launcher(backend)
        if not isinstance(launcher, str):
            return launcher
        if forced and strict:
            raise StrictError(f"xpu_extension: {VARIABLE}=cpp, but the C++ launcher is unavailable: {launcher}")
        warn_once(
            f"the C++ launcher is unavailable: {launcher}. The Python launcher runs the same kernels, but takes "
            f"longer to start each one. Set {VARIABLE}=python to choose it without this warning."
        )
    return _python_launcher(backend)


@functools.cache
def _python_launcher(backend: Backend) -> Launcher:
    from .python import PythonLauncher

    return PythonLauncher(backend)


@functools.cache
def stand_in(backend: Backend) -> PythonLauncher:
    """It takes all that the C++ launcher will, so that the bits do not change at the hand-over."""
    from .python import PythonLauncher

    launcher = PythonLauncher(backend)
    launcher.screens = True
    return launcher


def cpp_obstacle() -> str | None:
    """Why the C++ launcher is of no use here, whether or not it can be built."""
    from .cuda_driver import nvidia_obstacle

    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    return nvidia_obstacle() or ("it does not support free-threaded Python" if is_free_threaded else None)


@functools.cache
def background_build() -> cpp_build.BackgroundBuild | None:
    """Starts it, unless the library is there or cannot be had. `_cpp_launcher` finds the cause without a wait."""
    with contextlib.suppress(cpp_build.BuildError, OSError):
        if not cpp_obstacle() and not cpp_build.is_whole(cpp_build.library_path()):
            return cpp_build.BackgroundBuild()
    return None


@functools.cache
def _cpp_launcher(backend: Backend) -> Launcher | str:
    """The launcher, or why there is none."""
    from . import cuda_driver
    from .cpp import CppLauncher

    try:
        if obstacle := cpp_obstacle():
            return obstacle
        driver = cuda_driver.shared_driver()
        return CppLauncher(backend, cpp_build.load_launcher(), driver)
    except Exception as error:
        return str(error) if isinstance(error, cpp_build.BuildError) else describe(error)
