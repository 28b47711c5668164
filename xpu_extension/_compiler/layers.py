"""Finding the calls of modules that repeat in Dynamo's graph. Each becomes one node, which calls a `Layer`."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from .._compat import torch_dynamo_graphs as dynamo
from .._compat.torch_compiler import is_plain_fake, storage_of
from .templates import Layer, are_new

FEWEST_SPARED = 24
"""Nodes and their inputs. Tracing fewer takes less time than making a template."""
_LITERALS = bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format


@dataclass
class _Call:
    """The nodes of one call of a module, which follow each other."""

    nodes: list[Node]
    inner: list[_Call]
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    kind: object = None
    """Equal for calls that compute the same from the same inputs. None if it must stay as it is."""
    size: int = 0


def _subgraph_of(node: Node) -> GraphModule | None:
    value = operator.attrgetter(node.target)(node.graph.owning_module) if node.op == "get_attr" else None  # type: ignore[arg-type]
    return value if isinstance(value, GraphModule) else None


def _all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for subgraph in filter(None, map(_subgraph_of, node.all_input_nodes)):
            yield from _all_nodes(list(subgraph.graph.nodes))


def _spelling(nodes: Sequence[Node]) -> str:
    """Without any name. Inputs are numbered in the order of their first use."""
    numbers: dict[Node, str] = {}

    def word(value: Any) -> str:
        if not isinstance(value, Node):
            return repr(value) if value is None or type(value) in _LITERALS else f"@{id(value)}"
        if subgraph := _subgraph_of(value):
            return _spelling(list(subgraph.graph.nodes))
        return numbers.setdefault(value, f"%{len(numbers)}")

    lines = []
    for node in nodes:
        target = node.target if node.op.startswith("call_") or not _subgraph_of(node) else None
        parts: Any = None if node.op == "placeholder" else target, node.args, dict(node.kwargs)
        lines.append(f"{node.op} {map_aggregate(parts, word)} {word(node)}")
    return "\n".join(lines)


def _calls(nodes: Sequence[Node], stacks: dict[Node, tuple[str, ...]], depth: int) -> list[_Call]:
    runs = [(name, list(run)) for name, run in itertools.groupby(nodes, lambda node: stacks[node][depth : depth + 1])]
    return [_Call(run, _calls(run, stacks, depth + 1)) for name, run in runs if name]


def _stacks(graph: Graph) -> dict[Node, tuple[str, ...]]:
    """A checkpoint counts as a module, and the picking of a result goes with the call that gave it."""
    stacks: dict[Node, tuple[str, ...]] = {}
    last = None
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr", "output"):
            continue
        source = node.args[0] if node.target is operator.getitem else None
        if source is last is not None and isinstance(dynamo.example_of(last), tuple | list):
            stacks[node] = stacks[last]
            continue
        has_subgraph = any(map(_subgraph_of, node.all_input_nodes))
        stacks[last := node] = (*dynamo.modules_of(node), *[node.name] * has_subgraph)
    return stacks


def _describe(call: _Call, epoch: int) -> None:
    inside = set(call.nodes)
    sources = [source for node in call.nodes for source in node.all_input_nodes if source not in inside]
    call.inputs = [source for source in dict.fromkeys(sources) if not _subgraph_of(source)]
    call.outputs = [node for node in call.nodes if not inside.issuperset(node.users)]
    given, returned = (list(map(dynamo.example_of, nodes)) for nodes in (call.inputs, call.outputs))
    if not all([is_plain_fake(one) or isinstance(one, torch.SymInt) for one in given]):
        return
    nodes = list(_all_nodes(call.nodes))
    if not returned or not all(map(is_plain_fake, returned)) or not all(map(dynamo.can_be_traced_apart, nodes)):
        return
    tensors = [one for one in given if isinstance(one, torch.Tensor)]
    if not are_new(returned, storages := set(map(storage_of, tensors))):
        return
    overlap = len(storages) < len(tensors)
    shapes = str([(one.shape, one.dtype, one.requires_grad) for one in tensors])
    call.size = len(nodes) + len(tensors)
    call.kind = _spelling(call.nodes), tuple(map(call.nodes.index, call.outputs)), shapes, overlap, epoch


def _nested(calls: Sequence[_Call]) -> Iterator[_Call]:
    for call in calls:
        yield call
        yield from _nested(call.inner)


def _repeated(calls: list[_Call]) -> list[_Call]:
    """The outermost that pay."""
    counts = Counter([call.kind for call in _nested(calls)])
    chosen = []
    while calls:
        call = calls.pop()
        if call.kind and (counts[call.kind] - 1) * call.size >= FEWEST_SPARED:
            chosen.append(call)
        else:
            calls += call.inner
    counts = Counter([call.kind for call in chosen])
    return [call for call in chosen if counts[call.kind] > 1]


def _layer_of(call: _Call, module: GraphModule) -> Layer:
    graph = Graph()
    values = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(call.inputs)}
    for node in call.nodes:
        values |= {source: graph.node_copy(source) for source in node.all_input_nodes if source not in values}
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(map(values.__getitem__, call.outputs)))
    kind: Any = call.kind
    return Layer(GraphModule(module, graph), has_overlap=kind[3])


def outline_layers(module: GraphModule) -> list[Layer]:
    """This changes the module's graph, which still computes the same."""
    graph = module.graph
    stacks = _stacks(graph)
    calls = _calls(list(stacks), stacks, 0)
    # Layers on either side of an unknown change of mode may not be traced alike.
    epochs = dict(zip(stacks, itertools.accumulate(map(dynamo.changes_unknown_mode, stacks), initial=0), strict=False))
    for call in _nested(calls):
        _describe(call, epochs[call.nodes[0]])
    layers: dict[object, Layer] = {}
    replaced: dict[Node, Node] = {}
    chosen = sorted(_repeated(calls), key=lambda call: call.nodes[0])
    for call in chosen:
        if call.kind not in layers:
            layers[call.kind] = _layer_of(call, module)
    for call in chosen:
        with graph.inserting_before(call.nodes[-1].next):
            node = graph.call_function(layers[call.kind], tuple([replaced.get(one, one) for one in call.inputs]))
            for index, output in enumerate(call.outputs):
                replaced[output] = graph.call_function(operator.getitem, (node, index))
                output.replace_all_uses_with(replaced[output], propagate_meta=True)
        for old in reversed(call.nodes):
            graph.erase_node(old)
    module.recompile()
    return list(layers.values())
