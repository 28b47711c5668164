"""A traced forward with its matches in place, ready to run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._private.torch_api import has_hooks
from .graph import Context, Graph, Node, Unrecognised
from .paths import reader
from .patterns import MATCHERS
from .regions import Match, Region, regions_of
from .tracing import Trace

_PLAIN, _STRIDED = (Tensor, nn.Parameter), torch.strided
Values = dict[Node | None, Any]
Step = Callable[[nn.Module, Values], Any]


class Surprise(Exception):
    """A submodule's result is no tensor, or is of another dtype than the traced one when the forward asked."""


class Program:
    """It has no `steps` if nothing matched, and may then have a `miss` that says why."""

    def __init__(self, module: nn.Module, context: Context, shape: tuple[int, ...], excluded: Collection[str]) -> None:
        trace = Trace(module, context, shape).run()
        graph = trace.graph
        self.ops = {node.op for node in graph.nodes}
        self.failure = trace.failure
        self.miss: str | None = None
        found = [] if trace.failure else self._matches(graph, excluded)
        # A submodule that is a whole match is fused itself. Taking it over gains only where its result can be rounded.
        gains = any(_is_own(region) or _feeds_a_product(region) for region, _ in found)
        self.patterns = list(dict.fromkeys(match.pattern for _, match in found)) if gains else []
        self.absorbed = {node.path for region, _ in found for node in region.nodes if node.path} if gains else set()
        self.steps = _steps(module, graph, found) if gains else []
        self._input, self._output, self._sizes = graph.nodes[0], graph.output, list(graph.sizes.items())
        self._inlined, self._guards = [reader(module, path) for path in trace.inlined], trace.guards.compiled(module)

    def _matches(self, graph: Graph, excluded: Collection[str]) -> list[tuple[Region, Match]]:
        found = []
        for region in regions_of(graph):
            for matcher in MATCHERS:
                try:
                    match = matcher(region)
                except (Unrecognised, ArithmeticError, ValueError) as reason:
                    self.miss = self.miss or (str(reason) if _is_own(region) else None)
                    continue
                if match:
                    found += [(region, match)] * (match.pattern not in excluded)
                    self.miss = None
                    break
        return found

    def holds_for(self, module: nn.Module, x: Tensor) -> bool:
        for dim, size in self._sizes:
            if x.shape[dim] != size:
                return False
        return self._guards(module)

    def can_run(self, module: nn.Module) -> bool:
        for get in self._inlined:
            if has_hooks(get(module)):
                return False
        return bool(self.steps)

    def run(self, module: nn.Module, x: Tensor) -> Any:
        values: Values = {None: None, self._input: x}
        for node, step, dead in self.steps:
            values[node] = step(module, values)
            for other in dead:
                del values[other]
        return values[self._output]


def _is_own(region: Region) -> bool:
    return len({node.path for node in region.nodes}) > 1 or not region.root.path


def _feeds_a_product(region: Region) -> bool:
    return any(user.options.get("rounds_input") for user in region.graph.users(region.root))


def _steps(
    module: nn.Module, graph: Graph, found: Sequence[tuple[Region, Match]]
) -> list[tuple[Node, Step, list[Node]]]:
    """Each with the values that are dead after it, so that they take memory no longer than in the forward."""
    fused = {region.root: (region, match) for region, match in found}
    inside = {node for region, _ in found for node in region.nodes[:-1]}
    steps, needed = [], {graph.output}
    for node in graph.nodes[:0:-1]:
        if node in inside or (node.op == "attribute" and node not in needed):
            continue
        members = fused[node][0].nodes if node in fused else [node]
        dead = list(
            {one: None for member in members for one in member.inputs if one not in needed and one not in members}
        )
        needed.update(dead)
        if node.op in ("attribute", "child"):
            step = _fetching_step(node, reader(module, node.path))
        else:
            step = _fused_step(*fused[node], graph) if node in fused else _step(node, graph)
        steps.append((node, step, dead))
    return steps[::-1]


def _step(node: Node, graph: Graph) -> Step:
    assert node.call
    (function, args, kwargs), autocast = node.call, node.options.get("autocast", graph.context.autocast)
    device_type, changes_mode = graph.context.device.type, autocast != graph.context.autocast

    def call(module: nn.Module, values: Values) -> Any:
        with torch.autocast(device_type, autocast, bool(autocast)) if changes_mode else contextlib.nullcontext():
            return function(
                *[values[arg] if type(arg) is Node else arg for arg in args],
                **{name: values[arg] if type(arg) is Node else arg for name, arg in kwargs.items()},
            )

    return call


def _fetching_step(node: Node, get: Callable[[nn.Module], Any]) -> Step:
    if node.op == "attribute":
        return lambda module, values: get(module)
    source, checked = node.operands[0], node.options.get("dtype_read")

    def call(module: nn.Module, values: Values) -> Any:
        result = get(module)(values[source])
        if not isinstance(result, Tensor) or (checked and result.dtype != node.dtype):
            raise Surprise
        return result

    return call


def _fused_step(region: Region, match: Match, graph: Graph) -> Step:
    unfused = [(node, _step(node, graph)) for node in region.nodes]
    inputs, run = match.inputs, match.run
    given = [(node, node.dtype) for node in inputs if node]

    def call(module: nn.Module, values: Values) -> Any:
        for node, dtype in given:
            value = values[node]
            if type(value) not in _PLAIN or value.dtype is not dtype or value.is_nested or value.layout is not _STRIDED:
                break
        else:
            if (result := run(*[values[node] for node in inputs])) is not None:
                return result
        local = dict(values)
        for node, step in unfused:
            local[node] = step(module, local)
        return local[region.root]

    return call
