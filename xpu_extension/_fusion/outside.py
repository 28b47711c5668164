"""What a traced forward can read without going through `self`: globals, closures and their attributes."""

from __future__ import annotations

import dis
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .graph import Unrecognised

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LIBRARIES = ("torch.", "xpu_extension.", "typing.", "abc.", "contextlib.", "functools.")
_ABSENT = object()


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def is_library(module_name: str | None) -> bool:
    """Whether its code is taken to depend on its arguments alone."""
    return f"{module_name}.".startswith(_LIBRARIES)


@functools.cache
def _global_names(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


class Outside:
    """The outside variables that a trace depends on, each as a way to read it and the value it had."""

    def __init__(self) -> None:
        self.variables: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._followed: dict[tuple[int, tuple[str, ...]], Any] = {}

    def note_frame(self, frame: FrameType) -> None:
        namespace, names = frame.f_globals, frame.f_code.co_names
        for name in _global_names(frame.f_code):
            if name in namespace:
                self._note(namespace, name, functools.partial(namespace.get, name), names)
        for name, value in frame.f_locals.items():
            kind = type(value)  # `isinstance` would ask a stand-in
            if kind.__dictoffset__ and not is_library(kind.__module__):
                self.follow(name, value, names)

    def follow(self, name: str, value: Any, names: tuple[str, ...] = ()) -> None:
        """Notes what can change inside the value: its closure, or those of its attributes that are among `names`."""
        if is_constant(value) or isinstance(value, torch.Tensor) or (id(value), names) in self._followed:
            return
        self._followed[id(value), names] = value
        if isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, MethodType):
            self.follow(name, value.__func__)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.follow(name, part)
        elif inspect.isroutine(value):
            return
        elif isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
            raise Unrecognised(f"it reads {name}, which can change unseen")
        else:
            for attribute in names:
                found = inspect.getattr_static(value, attribute, _ABSENT)
                if hasattr(type(found), "__get__"):
                    self.follow(attribute, found if isinstance(found, FunctionType) else None)
                elif found is not _ABSENT:
                    self._note(value, attribute, functools.partial(getattr, value, attribute), names)

    def _follow_function(self, function: FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):
            return
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._note(cell, name, functools.partial(getattr, cell, "cell_contents"), code.co_names)
        for default in function.__defaults__ or ():
            self.follow(f"a default of {code.co_name}", default)

    def _note(self, owner: Any, name: str, read: Callable[[], Any], names: tuple[str, ...]) -> None:
        value = read()
        if value is math or (isinstance(value, ModuleType) and is_library(value.__name__)):
            return
        self.follow(name, value, names)
        self.variables[id(owner), name] = read, value
