"""The source of a function that makes a graph's calls, with one op in place of each match."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .patterns.regions import Match, Region
from .tracer.graph import Graph, Node
from .tracer.sizes import Size

Found = Sequence[tuple[Region, Match]]


def lines_of(graph: Graph, found: Found, start_again: Callable[..., Any]) -> Iterator[str]:
    """If a submodule fails its check, it returns `start_again(module, x, the submodules so far with their results)`."""
    fused = {region.root: (region, match) for region, match in found}
    steps = _steps(graph, found)
    children = [node for node in steps if node.op == "child"]
    checks = {child: tests for child in children if (tests := _checks(graph, child))}
    last_use = {one: step for step in steps for node in _members(step, fused) for one in node.inputs if one in steps}
    for child in children:
        last_use[child] = max(child, last_use.get(child, child), *checks, key=steps.index)
    for step in steps:
        yield from _fused_lines(graph, *fused[step]) if step in fused else [_line(graph, step)]
        if step in checks:
            done = [f"({one.source}, {_text(graph, one)})" for one in children[: children.index(step) + 1]]
            yield f"if not ({' and '.join(checks[step])}):"
            yield f"    return {graph.guards.name(start_again)}(module, x, [{', '.join(done)}])"
        dead = [node for node, last in last_use.items() if last is step and node is not graph.output]
        yield from (f"del {_text(graph, node)}" for node in dead)
    yield f"return {_text(graph, graph.output)}"


def can_start_again(graph: Graph, found: Found) -> bool:
    """Whether the ops before the last check can safely be made twice."""
    steps = [node for node in _steps(graph, found) if not any(node is region.root for region, _ in found)]
    last = max((index for index, node in enumerate(steps) if node.op == "child" and _checks(graph, node)), default=0)
    return not any(
        node.options.get("random") or (node.options.get("in_place") and node.operands[0].op == "child")
        for node in steps[:last]
    )


def _steps(graph: Graph, found: Found) -> list[Node]:
    inside = {node for region, _ in found for node in region.nodes[:-1]}
    return [node for node in graph.nodes[1:] if node not in inside]


def _members(step: Node, fused: dict[Node, tuple[Region, Match]]) -> list[Node]:
    return fused[step][0].nodes if step in fused else [step]


def _checks(graph: Graph, child: Node) -> list[str]:
    """What the rest of the trace took for granted about the result, and about the state that the call left."""
    name, result, stage = graph.guards.name, _text(graph, child), child.options["stage"]
    tests: list[str] = []
    if child.options.get("inspected"):
        tests += f"type({result}) is {name(Tensor)}", f"{result}.dtype is {name(child.dtype)}"
        tests.append(f"{result}.device == x.device")
    elif graph.tests_identity:
        tests.append(f"isinstance({result}, {name(Tensor)})")
    # A fused op reads it late, after a later submodule may have overwritten their common input.
    if any(user.options.get("stage", 0) > stage for user in graph.users(child.operands[0])):
        tests.append(f"{result} is not {_text(graph, child.operands[0])}")
    if conditions := graph.guards.stages[stage]:
        tests.append(f"{name(graph.guards.predicate(conditions))}(module, x)")
    return tests


def _text(graph: Graph, value: Any) -> str:
    if type(value) is Node:
        return f"v{index}" if (index := graph.nodes.index(value)) else "x"
    if type(value) is tuple or type(value) is list:
        items = "".join(f"{_text(graph, item)}, " for item in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    return value.source if type(value) is Size else graph.guards.name(value)


def _line(graph: Graph, node: Node) -> str:
    if node.call is None:
        return f"{_text(graph, node)} = {node.source}"
    function, args, kwargs = node.call
    words = [*(_text(graph, arg) for arg in args), *(f"{key}={_text(graph, arg)}" for key, arg in kwargs.items())]
    callee = f"{words.pop(0)}.{function}" if type(function) is str else node.source or graph.guards.name(function)
    line = f"{_text(graph, node)} = {callee}({', '.join(words)})"
    if node.options.get("autocast", graph.context.autocast) == graph.context.autocast:
        return line
    return f"with {graph.guards.name(torch.autocast)}(x.device.type, enabled=False): {line}"


def _fused_lines(graph: Graph, region: Region, match: Match) -> Iterator[str]:
    name, result = graph.guards.name, _text(graph, region.root)
    tests = [f"{name(_is_dense)}({_text(graph, node)}, {name(node.dtype)})" for node in match.inputs if node]
    yield f"{result} = {name(match.run)}{_text(graph, tuple(match.inputs))} if {' and '.join(tests)} else None"
    yield f"if {result} is None:"
    yield from (f"    {_line(graph, node)}" for node in region.nodes)
    yield from (f"    del {_text(graph, node)}" for node in region.nodes[:-1])


def _is_dense(value: Any, dtype: torch.dtype) -> bool:
    is_plain = type(value) is Tensor or type(value) is nn.Parameter
    return is_plain and value.dtype is dtype and not value.is_nested and value.layout is torch.strided
