"""Cutting an output layer, and all that depends on it, off Dynamo's graph.

That tail runs as it is written, after the compiled rest, with the layer's logits deferred. So they are the same kind
of tensor as after `fuse`, whether the loss is inside the model or outside.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from .._compat.torch_compiler import is_plain_fake, restoring_modes_on_error
from .._deferring.layer import deferred_linear, is_large, pays
from .._deferring.source import Tally
from .._fusion.output_layer import vocabulary_of
from .._runtime.report import Outcome
from .pieces import NUMBERS

_STEPS = {
    *("float", "bfloat16", "half", "to", "type", "type_as", "contiguous", "clone", "detach"),
    *("view", "reshape", "flatten", "getitem", "narrow", "transpose", "permute", "squeeze", "unsqueeze"),
    *("mul", "div", "truediv", "tanh", "add"),
}
"""The spellings of what deferred logits can take. One that they cannot take after all just forces them."""
_VOCABULARY = 30_000
"""A layer this wide counts as an output layer even with no embedding to compare it with."""
_MOST_OTHER_NODES = 64
"""Of the tail, none of which is fused."""


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _linear(outcomes: Counter[Outcome], insist: bool, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under DDP, Dynamo also runs each graph on fake tensors."""
    return F.linear(x, matrix, bias) if is_plain_fake(x) else deferred_linear(x, matrix, bias, insist, outcomes)


def _matmul(outcomes: Counter[Outcome], insist: bool, x: Tensor, transposed: Tensor) -> Tensor:
    return _linear(outcomes, insist, x, transposed.T)


_PRODUCTS: dict[Any, Callable[..., Tensor]] = {F.linear: _linear, operator.matmul: _matmul, torch.matmul: _matmul}


class _Uses(NamedTuple):
    steps: list[Node]
    has_loss: bool
    other: Node | None
    """One that needs their values."""


def _uses(layer: Node, classes: int) -> _Uses:
    steps, has_loss, other = [layer], False, None
    for node in steps:
        for user in node.users:
            result = _example(user)
            if user.target is F.cross_entropy and user.all_input_nodes[0] is node:
                has_loss = True
            elif _is_step(user, node, classes):
                steps.append(user)
            elif user.op != "output" and not isinstance(result, (*NUMBERS, torch.Size)):
                other = other or user
    return _Uses(steps, has_loss, other)


def _is_step(user: Node, node: Node, classes: int) -> bool:
    result = _example(user)
    if _name(user) not in _STEPS or not isinstance(result, Tensor):
        return False
    others = [_example(one) for one in user.all_input_nodes if one is not node and isinstance(_example(one), Tensor)]
    if _name(user) == "add":
        is_constant = len(others) == 1 and not others[0].requires_grad
        return (
            is_constant
            and user.all_input_nodes[0] is node
            and type(size := others[0].numel()) is int
            and size == classes
        )
    return not others and any([type(size) is int and size == classes for size in result.shape])


def _output_layers(graph: Graph, insist: bool, model: nn.Module | None) -> tuple[list[Node], list[Node], list[str]]:
    """Those to defer, the nodes that stand for their logits, and why others are not deferred."""
    lookups = graph.find_nodes(op="call_function", target=F.embedding)
    tables = [_example(node.kwargs.get("weight") or node.args[1]) for node in lookups]
    vocabularies = {len(table) for table in tables if table is not None and type(table.shape[0]) is int}
    if model is not None and (rows := vocabulary_of(model)):  # a graph break may follow the embedding
        vocabularies.add(rows)
    layers, steps, reasons = [], [], []
    for node in graph.nodes:
        if node.op != "call_function" or node.target not in _PRODUCTS or node.kwargs.keys() - {"bias"}:
            continue
        x, matrix, logits = _example(node.args[0]), _example(node.args[1]), _example(node)
        if not all(map(is_plain_fake, (x, matrix, logits))) or matrix.dim() != 2:
            continue
        features, classes = matrix.shape[::-1] if node.target is F.linear else matrix.shape
        if type(features) is not int or type(classes) is not int or classes <= features:
            continue
        uses, rows, trains = _uses(node, classes), math.prod(logits.shape[:-1]), logits.requires_grad
        is_vocabulary = classes in vocabularies or classes >= _VOCABULARY
        # Logits that are returned without a gradient are about to be read.
        if not (uses.has_loss or (is_vocabulary and trains)):
            continue
        is_known = type(rows) is int
        if not is_vocabulary and not insist and not (is_known and is_large(rows, features, classes)):
            continue
        if uses.other is not None:
            reasons.append(f"used by {_name(uses.other)}")
        elif is_known and not pays(rows, features, classes, logits.device, trains, insist):
            reasons.append("too small to gain")
        else:
            layers.append(node)
            steps += uses.steps
    return layers, steps, reasons


def _sources(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return list(dict.fromkeys([one for node in nodes for one in node.all_input_nodes if one not in inside]))


def _settings(graph: Graph) -> set[Node]:
    """Calls such as entering autocast, which neither take nor give a value."""
    found: set[Node] = set()
    for node in graph.nodes:
        has_value = isinstance(_example(node), (Tensor, tuple, list, *NUMBERS))
        if node.op == "call_function" and not has_value and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _tail_nodes(graph: Graph, layers: Sequence[Node], settings: set[Node]) -> list[Node]:
    """What depends on the layers. If any of that reads a tensor that the graph changes, everything after the first."""
    later = [node for node in graph.nodes if node >= layers[0] and node.op.startswith("call_") and node not in settings]
    dependents = dict.fromkeys(layers[:1])
    for node in later:
        if node in layers or any([one in dependents for one in node.all_input_nodes]):
            dependents[node] = None
    read = [example for example in map(_example, _sources(list(dependents))) if isinstance(example, Tensor)]
    return later if any([one.is_inference() or one._version for one in read]) else list(dependents)


class Tail:
    """What is left of a call once the compiled graph has run."""

    def __init__(self, module: GraphModule, defer: bool | None, model: nn.Module | None) -> None:
        """This changes the module's graph, if there is something to defer."""
        self.outcomes: Counter[Outcome] = Counter()
        self._forward: Callable[..., Any] | None = None
        graph, insist = module.graph, bool(defer)
        layers, steps, self.reasons = ([], [], []) if defer is False else _output_layers(graph, insist, model)
        if not layers:
            return
        settings = _settings(graph)
        nodes = _tail_nodes(graph, layers, settings)
        sources = _sources([*nodes, graph.output_node()])
        inputs = graph.find_nodes(op="placeholder")
        passed = [node for node in sources if node.op not in ("placeholder", "get_attr")]
        if len(nodes) - len(steps) > _MOST_OTHER_NODES or not all(
            [isinstance(_example(node), (Tensor, *NUMBERS)) for node in passed]
        ):
            self.reasons.append("too much of the model follows them")
            return
        taken = [node for node in sources if node.op == "placeholder"]
        self._taken, self._device_type = list(map(inputs.index, taken)), _example(layers[0]).device.type
        copied = {*nodes, *settings, *[node for node in sources if node.op == "get_attr"]}
        self._forward = self._build(module, [*passed, *taken], copied, layers, insist)
        graph.output_node().args = (tuple(passed),)
        for node in reversed(nodes):
            graph.erase_node(node)

    def _build(
        self, module: GraphModule, given: Sequence[Node], copied: set[Node], layers: Sequence[Node], insist: bool
    ) -> Callable[..., Any]:
        tail = Graph()
        values = {node: tail.placeholder(f"given_{index}") for index, node in enumerate(given)}
        for node in [node for node in module.graph.nodes if node in copied]:
            values[node] = tail.node_copy(node, values.__getitem__)
            if node in layers:
                values[node].target = product = functools.partial(_PRODUCTS[node.target], self.outcomes, insist)
                vars(product).update(__name__="deferred_logits", __module__=__name__)
        tail.output(map_arg(module.graph.output_node().args[0], values.__getitem__))
        return GraphModule(module, tail).forward

    def run(self, passed: Sequence[Any], inputs: Sequence[Any], grad_enabled: bool) -> Any:
        """From the compiled graph's results to the call's. Both parts make the same changes of mode, in turn."""
        for reason in self.reasons:
            Tally(self.outcomes).count(reason)
        if self._forward is None:
            return passed
        torch.set_grad_enabled(grad_enabled)
        with restoring_modes_on_error(self._device_type):
            return self._forward(*passed, *map(inputs.__getitem__, self._taken))
