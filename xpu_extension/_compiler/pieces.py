"""A captured graph, cut into pieces that a plan can hold and the nodes between them that need Python."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .._compat import torch_symbols as symbols
from .._compat.torch_api import is_overload, schema_of
from .._compat.torch_compiler import storage_of
from ..ops.core.plan import TYPE_NAMES

NUMBERS = bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat


@dataclass(eq=False)
class Piece:
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    exact: frozenset[Node]
    """The outputs that must have the strides that the graph promises. The others are only saved for our backward."""
    place: torch.device


def example_of(node: Node) -> Any:
    """A fake tensor, a number that may be symbolic, or a sequence of those."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    if isinstance(example := example_of(node), torch.Tensor):
        return [example]
    return [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]


def storages_of(*nodes: Node) -> list[int]:
    return [storage_of(tensor) for node in nodes for tensor in tensors_of(node) if tensor.layout == torch.strided]


def is_pure(op: Any) -> bool:
    if not is_overload(op):
        return op is operator.getitem
    is_repeatable = torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()
    return op.namespace in ("aten", "prims") and is_repeatable and not schema_of(op).is_mutable


def takes_offsets(graph: Graph) -> bool:
    """Whether some op names a place in a tensor's storage, and not in the tensor."""
    ops = torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_scatter.default
    return any([graph.find_nodes(op="call_function", target=op) for op in ops])


def is_overwrite(node: Node) -> bool:
    """How a graph ends if it changes an input."""
    if node.target is not torch.ops.aten.copy_.default or node.users or len(node.all_input_nodes) != 2:
        return False
    target, source = tensors = [example_of(one) for one in node.all_input_nodes]
    is_plain = all([one.dtype in TYPE_NAMES and not one.is_neg() for one in tensors]) and target.device == source.device
    return is_plain and node.all_input_nodes[0].op == "placeholder"


def _fits_a_plan(node: Node, in_python: Collection[Node]) -> bool:
    """Its results must be known from the inputs' sizes, and it must be an op that changes no argument."""
    example, sources = example_of(node), node.all_input_nodes
    if node.target is operator.getitem:
        return sources[0] not in in_python
    if "val" not in node.meta or symbols.is_data_dependent(node):
        return False
    if not is_overload(node.target):
        return isinstance(example, NUMBERS) and not any(map(tensors_of, sources)) and symbols.is_arithmetic(node.target)
    if not all(
        [isinstance(example_of(source), (torch.Tensor, *NUMBERS)) or example_of(source) is None for source in sources]
    ):
        return False
    if isinstance(example, NUMBERS):
        return symbols.is_arithmetic(node.target)
    op: Any = node.target
    return is_overwrite(node) or (not schema_of(op).is_mutable and op.namespace != "profiler")


def piece_of(nodes: Sequence[Node], binders: dict[Any, Node], saved: Collection[Node]) -> Piece:
    inside = set(nodes)
    given = [source for node in nodes for source in node.all_input_nodes if source not in inside]
    needed = {symbol for node in (*given, *nodes) for symbol in symbols.free_in(example_of(node))}
    needed -= {symbol for node in given for symbol in symbols.bound_by(example_of(node))}
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    is_saved = [
        node in saved and all([user in inside or user.op == "output" for user in node.users]) for node in outputs
    ]
    places = [tensor.device for node in (*nodes, *given) for tensor in tensors_of(node)]
    return Piece(
        list(nodes),
        list(dict.fromkeys([*given, *[node for symbol, node in binders.items() if symbol in needed]])),
        outputs,
        frozenset([node for node, only_saved in zip(outputs, is_saved, strict=True) if not only_saved]),
        next((place for place in places if place.type not in ("cpu", "meta")), torch.device("cpu")),
    )


def results_of(graph: Graph) -> list[Any]:
    """Nodes, numbers and None."""
    results: Any = graph.output_node().args[0]
    return list(results)


def cut(graph: Graph, visible: int | None) -> list[Piece | Node]:
    """In order, without the inputs and the output. The graph's results from number `visible` on are saved tensors."""
    results = results_of(graph)
    saved = set(results[visible:]) - set(results[:visible]) if visible is not None else set()
    parts: list[Piece | Node] = []
    in_python: set[Node] = set()
    binders: dict[Any, Node] = {}
    run: list[Node] = []
    for node in graph.nodes:
        if node.op == "call_function" and _fits_a_plan(node, in_python):
            run.append(node)
            continue
        if run and node.op not in ("placeholder", "get_attr"):
            parts += [piece_of(run, binders, saved)] if any(map(tensors_of, run)) else run
            run = []
        if node.op not in ("placeholder", "get_attr", "output"):
            parts.append(node)
        in_python.add(node)
        binders = dict.fromkeys(symbols.bound_by(example_of(node)), node) | binders
    return parts
