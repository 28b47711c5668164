"""What a trace depends on, as Python expressions over `module` and its input `x`."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any


def _same(value: Any, before: Any) -> bool:
    """Equality would not tell 1 from 1.0 or 0.0 from -0.0."""
    return type(value) is type(before) and repr(value) == repr(before)


class Guards:
    """A submodule may change what the forward reads after calling it, so each such call opens a new stage."""

    def __init__(self) -> None:
        self.stages: list[dict[str, None]] = [{}]
        self._namespace: dict[str, Any] = {"same": _same}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """By which generated source can refer to it."""
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._namespace[name] = value
        return name

    def attribute(self, source: str, name: str) -> str:
        is_spelt = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{source}.{name}" if is_spelt else f"getattr({source}, {name!r})"

    def require(self, condition: str, stage: int = -1) -> None:
        self.stages[stage][condition] = None

    def require_same(self, source: str, value: Any, stage: int = -1) -> None:
        self.require(f"({source} is {self.name(value)} or same({source}, {self.name(value)}))", stage)

    def predicate(self, conditions: Iterable[str]) -> Callable[[Any, Any], bool]:
        """An expression that raises, as when an attribute has gone, does not hold."""
        return self.function(
            ["try:", f"    return {' and '.join(conditions)}", "except Exception:", "    return False"]
        )

    def function(self, lines: Iterable[str]) -> Callable[[Any, Any], Any]:
        scope: dict[str, Any] = {}
        exec(_compiled("\n    ".join(["def generated(module, x):", *lines])), self._namespace, scope)
        return scope["generated"]


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<xpu_extension.fuse>", "exec")
