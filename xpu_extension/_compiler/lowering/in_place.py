"""A few rows written into an input, as into a static cache. The graph spells that as two copies of the whole input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..ir import Buffer, Value
from ..pieces import is_overwrite
from ..program import Program
from . import externs

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
}


def may_overwrite(node: Node) -> bool:
    """Whether the node's result ends up in its first argument, whose old values nothing else takes."""
    if node.target not in _IN_PLACE or len((target := node.all_input_nodes[0]).users) != 2:
        return False
    (last,) = target.users.keys() - {node}
    uses: list[Node] = []
    map_arg((node.args, node.kwargs), uses.append)
    return is_overwrite(last) and last.all_input_nodes == [target, node] and uses.count(target) == 1


def overwritten(program: Program, overload: Any, arguments: Sequence[Any]) -> Value:
    old: Buffer = arguments[0].buffer
    new = Buffer(old.dtype, old.shape, old.strides, aligned=old.aligned, storage=old)
    externs.call(program, _IN_PLACE[overload], arguments, [None], changed=new)
    return externs.value_in(new)
