"""Which of a group's results take the memory of a source that nothing reads afterwards."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .access import Access, ranked, strided
from .grouping import Group, Node
from .ir import Buffer
from .lowering.externs import CONVOLUTIONS

aten = torch.ops.aten

_FRESH = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, *CONVOLUTIONS}
"""Their results are new memory. Another op may return a tensor that it keeps, whatever its schema says."""


def is_all_of(buffer: Buffer, access: Access) -> bool:
    """Whether it reaches each element of a dense buffer once."""
    whole = strided(buffer.shape, buffer.strides)
    return ranked(access) == access and ranked(whole) == whole and whole.distinct == access.distinct


def reuse_memory(nodes: Sequence[Node], outputs: Collection[Buffer], stored: Collection[Buffer]) -> None:
    """`nodes` come in the order in which they run. Sets the `storage` of those results."""
    last_reader = {buffer: node for node in nodes for buffer in node.reads}
    spare = {
        buffer for node in nodes if isinstance(node, Group) or node.node.target in _FRESH for buffer in node.writes
    }
    spare -= {one for node in nodes for buffer in node.writes if buffer.storage for one in (buffer, buffer.storage)}
    spare.difference_update(outputs)
    for group in nodes:
        # The barrier between reading and writing would stall the prefetching of a loop down the rows.
        if not isinstance(group, Group) or any([loop.partials for loop in group.accesses]):
            continue
        dying = [buffer for buffer in group.reads if buffer in spare and last_reader[buffer] is group]
        for loop in group.accesses if dying else ():
            result, access = loop.target.data, group.target(loop)
            if result not in stored or result.storage or loop.target.lookups or not is_all_of(result, access):
                continue
            for source in dying:
                reads = {(at, part.arguments) for part, at in group.loads if part.data is source}
                if source.dtype == result.dtype and reads == {(access, ())} and is_all_of(source, access):
                    result.storage = source
                    dying.remove(source)
                    break
