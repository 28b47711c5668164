"""A function under Dynamo, which runs as it is wherever it cannot be captured."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from types import CodeType
from typing import Any

from .._base.errors import StrictError, describe, warn_once
from .._compat import torch_compiler
from .._runtime import blocks
from .capture import Capture, open_triton, running
from .planning import GRAPH


class _Failures(threading.local):
    pending: dict[CodeType, str] | None = None
    """The frames that could not be captured in the call now running on this thread."""


_failures = _Failures()


def _note_failure(code: CodeType, cause: Exception | str) -> None:
    if _failures.pending is not None:
        _failures.pending[code] = cause if isinstance(cause, str) else describe(cause).strip().splitlines()[0]


def _call_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def forward_of(module_type: type) -> Callable[..., Any]:
    """Dynamo starts in no frame of PyTorch's own, and keeps graphs by code object. So each class gets one of ours."""
    name = f"{module_type.__name__}.forward"
    names = {field: name for field in ("co_name", "co_qualname") if hasattr(CodeType, field)}
    return types.FunctionType(_call_forward.__code__.replace(**names), globals())  # type: ignore[arg-type]


class Captured:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = torch_compiler.optimizer(open_triton, _note_failure)(function)
        self.captures: dict[Capture, None] = {}
        self.uncaptured: dict[str, str] = {}
        """The reason, by the name of each function that runs as it is."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer, failures = (running.captures, _failures.pending), dict[CodeType, str]()
        running.captures, _failures.pending = self.captures, failures
        try:
            result = self._function(*args, **kwargs)
        finally:
            running.captures, _failures.pending = outer
        # Had the call raised, the failure would have been the user's own error, which the next call may not repeat.
        for code, cause in failures.items():
            torch_compiler.stop_capturing(code)
            self.uncaptured[name := getattr(code, "co_qualname", code.co_name)] = cause
            warn_once(f"{name} could not be captured, so it runs as it is. {cause}")
        if self.uncaptured and (block := blocks.current()).backend is not None:
            block.unfused[GRAPH, "could not be captured"] += 1
            if block.strict:
                name, cause = next(iter(self.uncaptured.items()))
                raise StrictError(f"xpu_extension: {name} could not be captured. {cause}")
        return result
