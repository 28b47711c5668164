"""Watching the Python that a traced forward runs, for what a graph cannot hold: side effects and outside state."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from .graph import Unrecognised
from .outside import Outside, is_library

F = TypeVar("F", bound=Callable[..., Any])

_HARMLESS = {len, isinstance, issubclass, getattr, hasattr, callable, iter, min, max, abs, sum, all, any, pow, round}
_READERS = {"get", "keys", "values", "items", "index", "count", "startswith", "endswith", "lower", "upper"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}


def trusted(function: F) -> F:
    """For the tracer's own entry points, which the watch would only slow down."""

    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        watch = sys.getprofile()
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(watch)

    return cast(F, unwatched)


@functools.cache
def _writes(code: CodeType) -> bool:
    return any(
        step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )


class Watch:
    """A profile function. It stops the forward before anything with a side effect, and notes what else it can see."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside

    def __call__(self, frame: FrameType, event: str, called: Any) -> None:
        if event not in ("call", "c_call") or is_library(frame.f_globals.get("__name__")):
            return
        if event == "c_call":
            if not _is_harmless(called):
                raise Unrecognised(f"it calls {called.__name__}")
            return
        code = frame.f_code
        if _writes(code):
            raise Unrecognised(f"{code.co_name} assigns to something outside itself")
        self._outside.note_frame(frame)


def _is_harmless(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType) or owner is None:
        home = getattr(function, "__module__", None) or getattr(owner, "__name__", "torch")
        return function in _HARMLESS or home == "math" or f"{home}.".startswith("torch.")
    if isinstance(owner, dict | list | tuple | str):
        return function.__name__ in _READERS
    return f"{getattr(owner, '__module__', '')}.".startswith("torch.")
