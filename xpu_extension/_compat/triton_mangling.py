"""Triton 3.6 names each instance of a helper by its flattened arguments, and compiles one instance for a name.

Calls with `((a, b), (c,))` and `((a,), (b, c))` would share code, so the second would get the first's addresses.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import triton.language as tl
from triton.compiler import code_generator

_call = code_generator.CodeGenerator.call_JitFunction


def _spelled(values: Iterable[Any]) -> str:
    return "".join([f"T{_spelled(value)}E" if isinstance(value, tl.tuple | tuple | list) else "v" for value in values])


class _Nesting:
    """Triton's "caller context", which adds to the name."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._text = _spelled(arguments)

    def mangle(self) -> str:
        return self._text if "T" in self._text else ""

    def initialize_callee(self, *_: Any) -> None:
        """Triton calls this on every context."""


def _call_by_nesting(self: Any, fn: Any, args: Sequence[Any], kwargs: Any, caller_context: Any = None) -> Any:
    if isinstance(caller_context or self.caller_context, _Nesting | None):
        caller_context = _Nesting([*args, *[kwargs[name] for name in fn.arg_names if name in kwargs]])
    return _call(self, fn, args, kwargs, caller_context)


def tell_nestings_apart() -> str:
    """Returns what to add to a kernel's key in Triton's cache, where one that was compiled without this may lie."""
    if "constants" not in inspect.signature(code_generator.mangle_fn).parameters:
        return ""  # it names whole types
    code_generator.CodeGenerator.call_JitFunction = _call_by_nesting
    return "01"  # keys are hexadecimal
