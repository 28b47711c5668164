"""Common subexpression elimination. PyTorch's own imports most of Inductor, which takes a second."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .._compat.torch_api import is_overload, schema_of
from .._compat.torch_symbols import is_arithmetic
from .pieces import example_of, is_pure, storages_of


def _spelling(node: Node) -> object:
    """As text, because 1 == 1.0 == True, and 0.0 == -0.0."""
    return node.target, repr(map_arg((node.args, node.kwargs), lambda source: {"node": source}))


def drop_duplicates(graph: Graph) -> None:
    """Two results stay apart, since the caller may change one."""
    returned = set(storages_of(*graph.output_node().all_input_nodes))
    sizes: dict[str, Node] = {}
    values: dict[object, Node] = {}
    for node in list(graph.nodes):
        op: Any = node.target
        first = node
        if node.op != "call_function" or node.meta.get("unbacked_bindings"):
            continue
        if isinstance(example_of(node), torch.SymInt):
            first = sizes.setdefault(str(example_of(node)), node) if is_arithmetic(op) else node
        elif is_overload(op) and schema_of(op).is_mutable:
            values.clear()
        elif is_pure(op) and returned.isdisjoint(storages_of(node)):
            first = values.setdefault(_spelling(node), node)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)
