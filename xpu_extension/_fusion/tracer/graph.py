"""The record of one module's forward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .guards import Guards


class Unrecognised(Exception):
    """The message says why the module is left alone."""


class Context(NamedTuple):
    """What a trace holds for, besides its guards."""

    dtype: torch.dtype
    rank: int
    device: torch.device
    autocast: torch.dtype | None
    grad_enabled: bool


@dataclass(eq=False)
class Node:
    op: str
    """"input", "attribute", "child", or a name from operations.py."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    """A guess, for what comes out of a child."""
    operands: tuple[Any, ...] = ()
    """Nodes and numbers, in an order that is the same for every spelling of the op."""
    options: dict[str, Any] = field(default_factory=dict)
    call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
    """The function, or the name of a method, and the arguments as the forward gave them."""
    source: str = ""
    """The expression that finds an attribute or a child."""
    owner: int = 0
    """The id of the submodule whose forward made the node, if any."""

    @property
    def inputs(self) -> list[Node]:
        _, args, kwargs = self.call or (None, (), {})
        return [value for value in (*args, *kwargs.values()) if isinstance(value, Node)]

    def ancestry(self, within: Callable[[Node], bool] = lambda node: True) -> Iterator[Node]:
        """Itself and what it was computed from, each once. It looks no further behind a node that is not `within`."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (node := waiting.pop())
            if node is self or within(node):
                new = [other for other in dict.fromkeys(node.inputs) if other not in seen]
                seen.update(new)
                waiting += new


@dataclass
class Graph:
    context: Context
    guards: Guards
    nodes: list[Node] = field(default_factory=list)
    """In the order of their making. The first is the input."""
    output: Node | None = None
    tests_identity: bool = False
    """Whether its code has an `is`, which may have told a submodule's result from None."""

    def users(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if node in other.inputs]

    def size(self, dim: int) -> int:
        """Reads one of the input's sizes, for which alone the trace then holds."""
        size = self.nodes[0].shape[dim]
        self.guards.require(f"x.shape[{dim}] == {size}", stage=0)
        return size
