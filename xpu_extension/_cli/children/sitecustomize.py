"""Brings `xpu-extension run` to a child interpreter, once that imports PyTorch.

`run` puts this folder on `PYTHONPATH`, so every Python that the program starts runs this file, whatever its version
and its packages. It has to be quick, and to leave no trace in one that never imports PyTorch.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "XPU_EXTENSION_RUN"


class _Finder:
    """Any of these may be what imports PyTorch, and none can be used half imported, so it waits for all."""

    names = "torch", "triton", "xpu_extension"

    def __init__(self) -> None:
        self.unfinished: list[str] = []
        self.done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.done or name not in self.names:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def join_if_ready(self) -> None:
        if self.done or self.unfinished or sys.modules.get("torch") is None:
            return
        # It stays in `sys.meta_path`, which another thread may be going through.
        self.done = True
        try:
            from xpu_extension._cli.process import join_parent
        except Exception as error:
            if not isinstance(error, ImportError) or not (error.name or "").startswith("xpu_extension"):
                print(f"xpu_extension: {sys.executable} runs on PyTorch's own kernels ({error!r})", file=sys.stderr)
        else:
            join_parent()


class _Loader:
    """Stands in for a module's loader until the module runs, since Python has no hook for the end of an import."""

    def __init__(self, spec: Any, finder: _Finder) -> None:
        self._spec, self._loader, self._finder = spec, spec.loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._finder.unfinished.append(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.unfinished.remove(self._spec.name)
        self._finder.join_if_ready()


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    del sys.modules["sitecustomize"]
    try:
        # The one that this file hides. If there is none, Python takes the error to mean just that.
        __import__("sitecustomize")
    finally:
        if os.environ.get(VARIABLE):
            finder = _Finder()
            sys.meta_path.insert(0, finder)
            finder.join_if_ready()


if __name__ == "sitecustomize":
    _start()
