"""The input's sizes, on which a trace depends only as far as the forward's result does."""

from __future__ import annotations

import operator
from typing import Any

from .graph import Unrecognised
from .guards import Guards
from .proxy import ARITHMETIC, COMPARISONS, Target, target_of


class Size(Target):
    """An integer computed from them. It has no guards where the input is a submodule's result, of unknown shape."""

    label = "a size"

    def __init__(self, guards: Guards | None, source: str, example: int) -> None:
        super().__init__()
        self.guards, self.source, self.example = guards, source, example

    def _guards(self) -> Guards:
        if self.guards is None:
            raise Unrecognised("it reads the shape of a submodule's result")
        return self.guards

    def fixed(self) -> Any:
        self._guards().require(f"{self.source} == {self._guards().name(self.example)}", stage=0)
        return self.example

    def attribute(self, name: str) -> Any:
        return getattr(self.fixed(), name)

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = name if name in ARITHMETIC or name in COMPARISONS else name[1:]
        if op not in ARITHMETIC and op not in COMPARISONS:
            return getattr(self.fixed(), f"__{name}__")(*args)
        function, order = getattr(operator, op), -1 if name == f"r{op}" else 1
        other = Size(self.guards, str(args[0]), args[0]) if type(args[0]) is int else target_of(args[0])
        if type(other) is not Size:
            return function(*(self.fixed(), args[0])[::order])
        a, b = (self, other)[::order]
        source = f"{self._guards().name(function)}({a.source}, {b.source})"
        result = Size(self.guards, source, function(a.example, b.example))
        return result.proxy if type(result.example) is int else result.fixed()
