"""A function under Dynamo, which runs as it is wherever it cannot be captured."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from .._base.errors import StrictError, warn_once
from .._compat import torch_compiler
from .._compat.torch_api import hide_from_dynamo, is_in_checkpoint, is_plain_eager
from .._runtime import blocks
from . import changing_sizes
from .capture import Capture, backend_for, running
from .graph import count_fallback


def _call_forward(module: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


@functools.lru_cache(maxsize=1024)
def forward_of(module_type: type) -> Callable[..., Any]:
    """Dynamo starts in no frame of PyTorch's own, and keeps graphs by code object. So each class gets one of ours."""
    name = f"{module_type.__name__}.forward"
    names: dict[str, Any] = {field: name for field in ("co_name", "co_qualname") if hasattr(CodeType, field)}
    return FunctionType(_call_forward.__code__.replace(**names), globals())


def _note_failure(code: CodeType, failure: torch_compiler.Failure) -> None:
    running.failures[code] = failure


class Captured:
    def __init__(self, function: Callable[..., Any], defer_logits: bool | None) -> None:
        self.captures: dict[Capture, None] = {}
        self.uncaptured: dict[str, str] = {}
        """The reason, by the name of each function that runs as it is."""
        self._given_up: dict[CodeType, torch_compiler.Failure] = {}
        self._original = function
        self._function = torch_compiler.optimized(function, backend_for(defer_logits), self._given_up, _note_failure)

    @hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_plain_eager() or torch_compiler.is_fx_tracing():
            count_fallback(blocks.current(), "under a mode or a transform")
            return self._original(*args, **kwargs)
        outer = running.model, running.captures, running.failures
        failures: dict[CodeType, torch_compiler.Failure] = {}
        if running.model is None and args and isinstance(args[0], nn.Module):
            running.model = args[0]
        if running.captures is None:
            changing_sizes.call.began_as_before = None
        running.captures, running.failures = self.captures, failures
        if is_in_checkpoint():  # its second pass must find the graph of its first, though a new size has added one
            torch_compiler.prefer_older_graphs()
        try:
            result = self._function(*args, **kwargs)
        finally:
            running.model, running.captures, running.failures = outer
        # Had the call raised, the failure would have been the user's own error, which the next call may not repeat.
        if failures:
            self._give_up(failures)
        if self.uncaptured:
            count_fallback(block := blocks.current(), "could not be captured")
            if block.strict:
                name, cause = next(reversed(self.uncaptured.items()))
                raise StrictError(f"xpu_extension: {name} could not be captured. {cause}")
        return result

    def _give_up(self, failures: dict[CodeType, torch_compiler.Failure]) -> None:
        """A function fails with the one that it calls, so the warning names the innermost."""
        self._given_up |= failures
        causes = {torch_compiler.name_of(code): failure.cause for code, failure in failures.items()}
        self.uncaptured |= causes
        for cause, name in {cause: name for name, cause in causes.items()}.items():
            warn_once(f"{name} could not be captured, so it runs as it is. {cause}")
