"""Which launcher serves a backend."""

from __future__ import annotations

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

if TYPE_CHECKING:
    from ..ops.core.plan import Plan
    from ..ops.core.registry import Op

VARIABLE = "XPU_EXTENSION_LAUNCHER"

_lock = threading.Lock()

GraphPlanner = Callable[[list[Any]], tuple[Any, "Plan | None", torch.device]]
"""From the inputs of a piece of a compiled graph to a note of its own, a plan that owns them if any, and its device."""

GraphRunner = Callable[[list[Any]], tuple[Any, list[Any] | None]]
"""Returns the note, and the results if a plan ran, which empties the list. No note means an input of no plain type."""


class Launcher(Protocol):
    name: str
    backend: Backend
    screens: bool
    """Whether it takes the ops that have a `screen`, most of whose calls it has to pass on at next to no cost."""
    overrides: dict[str, Any]
    """By overload. These outlive a registration, and so do the plans that they hold."""

    def install(self, ops: Sequence[Op], library: torch.library.Library) -> None: ...

    def update(self, overload: str) -> None:
        """Follow a change in the registry."""

    def attach(self, block: Block) -> Totals:
        """Prepare to serve the block. Returns what reads its counts."""

    def set_default(self, block: Block) -> None: ...

    def graph_runner(self, planner: GraphPlanner) -> GraphRunner: ...


def choose_launcher(backend: Backend, strict: bool = False) -> Launcher:
    """The first call for a GPU may build the C++ launcher. Only the threads that ask for it wait."""
    forced = os.environ.get(VARIABLE) or None
    if forced not in (None, "python", "cpp"):
        raise ValueError(f"{VARIABLE} must be 'python' or 'cpp', not {forced!r}")
    if forced != "python" and not backend.interpreted:
        with _lock:
            launcher = _cpp_launcher(backend)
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


def cpp_obstacle() -> str | None:
    """Why the C++ launcher is of no use here, whether or not it can be built."""
    from .._compat.triton_api import driven_target

    # Other vendors' chips also call themselves "cuda" in PyTorch.
    if (target := driven_target()) != "cuda" or not torch.version.cuda:
        return f"it launches on NVIDIA GPUs only, and Triton's back end is {target!r}"
    return "it does not support free-threaded Python" if sysconfig.get_config_var("Py_GIL_DISABLED") else None


@functools.cache
def _cpp_launcher(backend: Backend) -> Launcher | str:
    """The launcher, or why there is none."""
    from .cpp import CppLauncher
    from .cpp_build import BuildError, load_launcher
    from .cuda_driver import CudaDriver

    try:
        if obstacle := cpp_obstacle():
            return obstacle
        driver = CudaDriver()
        return CppLauncher(backend, load_launcher(), driver)
    except Exception as error:
        return str(error) if isinstance(error, BuildError) else describe(error)
