"""Watching the Python that a traced forward runs, for what a graph cannot hold: side effects and outside state."""

from __future__ import annotations

import dis
import functools
import math
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar, cast

from .graph import Unrecognised

F = TypeVar("F", bound=Callable[..., Any])

PLAIN = (bool, int, float, str, type(None))
_HARMLESS = {
    len,
    isinstance,
    issubclass,
    getattr,
    hasattr,
    callable,
    iter,
    next,
    min,
    max,
    abs,
    sum,
    all,
    any,
    pow,
    round,
}
_READERS = {"get", "keys", "values", "items", "index", "count", "startswith", "endswith", "lower", "upper"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_LIBRARIES = ("torch.", "xpu_extension.", "typing.", "abc.", "contextlib.", "functools.")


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
    """A profile function. It stops the forward before anything with a side effect, and notes the globals it can see."""

    def __init__(self) -> None:
        self.globals: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        """Each as (namespace, name, value)."""

    def __call__(self, frame: FrameType, event: str, called: Any) -> None:
        if event not in ("call", "c_call") or f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            return
        if event == "c_call":
            if not _is_harmless(called):
                raise Unrecognised(f"it calls {called.__name__}")
            return
        code = frame.f_code
        if _writes(code):
            raise Unrecognised(f"{code.co_name} assigns to something outside itself")
        for name in code.co_names:
            if name in frame.f_globals:
                self.note(frame.f_globals, name, code.co_names)

    def note(self, namespace: Any, name: str, names: tuple[str, ...]) -> None:
        """The variable, and those of its attributes that are among the `names`."""
        value = namespace[name]
        if (id(namespace), name) in self.globals and isinstance(value, PLAIN):
            return
        library = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if value is math or f"{library}.".startswith(_LIBRARIES):
            return
        if isinstance(value, list | dict | set):
            raise Unrecognised(f"it reads {name}, which can change unseen")
        known = (id(namespace), name) in self.globals
        self.globals[id(namespace), name] = namespace, name, value
        inner = getattr(value, "__dict__", {})
        for attribute in () if known else inner.keys() & set(names):
            self.note(inner, attribute, names)


def _is_harmless(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType) or owner is None:
        home = getattr(function, "__module__", None) or getattr(owner, "__name__", "torch")
        return function in _HARMLESS or home == "math" or f"{home}.".startswith("torch.")
    return function.__name__ in _READERS or f"{getattr(owner, '__module__', '')}.".startswith("torch.")
