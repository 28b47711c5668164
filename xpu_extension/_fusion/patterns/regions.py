"""The pieces of a graph that patterns look at, and what a pattern makes of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._base.dtypes import widened
from ..tracer.graph import Graph, Node, Unrecognised
from .algebra import ALGEBRAIC, Expression, expression_of, is_fixed


class Match(NamedTuple):
    pattern: str
    inputs: Sequence[Node | None]
    run: Callable[..., torch.Tensor | None]
    """Takes the values of the inputs, which have their traced dtypes. Returns None to leave a call to the region."""


class Region:
    """One node that is not algebraic, or all the algebra that leads up to `root`."""

    def __init__(self, graph: Graph, root: Node) -> None:
        self.graph, self.root = graph, root
        reached = (
            set(root.ancestry(lambda node: node.op in ALGEBRAIC)) if root.op in ALGEBRAIC else {root, *root.inputs}
        )
        self.nodes = [
            node
            for node in graph.nodes
            if node is root or (node in reached and node.op in ALGEBRAIC and root.op in ALGEBRAIC)
        ]
        self.sources = [
            node for node in graph.nodes if node in reached and node not in self.nodes and not is_fixed(node)
        ]
        self.ops = {node.op for node in self.nodes}

    @functools.cached_property
    def expression(self) -> Expression:
        """Raises unless one kernel, which rounds once, may stand for the region."""
        for node in self.nodes[:-1]:
            if node is self.graph.output or any(user not in self.nodes for user in self.graph.users(node)):
                raise Unrecognised("an intermediate result is used elsewhere too")
        dtypes = {source.dtype for source in self.sources}
        usual = {*dtypes, *map(widened, dtypes), self.root.dtype, torch.float64}
        for node in self.nodes:
            stored = {ancestor.dtype for ancestor in node.ancestry() if ancestor.op in ("attribute", "constant")}
            if node.dtype not in usual and not (
                is_fixed(node) and node.dtype in stored and torch.float64 not in dtypes
            ):
                raise Unrecognised(f"it rounds to {node.dtype} on the way")
        if len({widened(dtype) for dtype in (*dtypes, self.root.dtype)}) > 1:
            raise Unrecognised("it mixes float64 with other dtypes")
        return expression_of(self.root, self.graph)

    @property
    def is_whole_module(self) -> bool:
        return self.root is self.graph.output and self.sources == self.graph.nodes[:1]

    @property
    def result_dtype(self) -> torch.dtype:
        """Half precision at once, where autocast would round the result to that before anything read it."""
        users, autocast = self.graph.users(self.root), self.graph.context.autocast
        if autocast and self.root.dtype == torch.float32 and self.root is not self.graph.output:
            rounded = users and all(user.options.get("rounds_input") for user in users)
            return autocast if rounded else self.root.dtype
        return self.root.dtype


def regions_of(graph: Graph) -> list[Region]:
    """Algebra is taken only at its full extent, so that a formula with something added is no match."""

    def ends_region(node: Node) -> bool:
        if node.op not in ALGEBRAIC:
            return node.op.endswith("_norm")
        return not is_fixed(node) and not any(user.op in ALGEBRAIC for user in graph.users(node))

    return [Region(graph, node) for node in graph.nodes if ends_region(node)]
