"""A cast to a wider dtype and back gives the tensor that it began with. Adapters under autocast make one a layer."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .._base.dtypes import FLOATS
from .._compat.torch_api import is_overload, schema_of
from .lowering.views import VIEWS
from .pieces import example_of

_CASTS = torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default


def _source_of(cast: Node) -> Node | None:
    """If it is a cast that keeps the device and the layout."""
    if cast.op != "call_function" or cast.target not in _CASTS:
        return None
    source = cast.all_input_nodes[0]
    before, after = example_of(source), example_of(cast)
    if not all([isinstance(one, torch.Tensor) and one.layout == torch.strided for one in (before, after)]):
        return None
    is_plain = {before.dtype, after.dtype} <= set(FLOATS) and before.device == after.device and not before.is_neg()
    # As text, because comparing symbolic strides would add a guard.
    return source if is_plain and str((before.stride(), before.storage_offset())) == str((after.stride(), 0)) else None


def _keeps_to_itself(node: Node) -> bool:
    """Whether its memory stays inside the graph, and is only read."""
    return all(map(_only_reads, node.users))


def _only_reads(user: Node) -> bool:
    if user.target is operator.getitem:
        return _keeps_to_itself(user)
    op: Any = user.target
    if not is_overload(op) or schema_of(op).is_mutable:
        return False
    return not (op.is_view or op in VIEWS) or _keeps_to_itself(user)


def drop_round_trips(graph: Graph) -> None:
    for back in list(graph.nodes):
        if not (wide := _source_of(back)) or not (source := _source_of(wide)):
            continue
        dtype = example_of(source).dtype
        is_exact = example_of(back).dtype == dtype and example_of(wide).dtype.itemsize > dtype.itemsize
        if is_exact and _keeps_to_itself(back):
            back.replace_all_uses_with(source)
            graph.erase_node(back)
            if not wide.users:
                graph.erase_node(wide)
