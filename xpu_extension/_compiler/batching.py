"""Small casts that share a launch. Autocast has two for each weight, and starting one takes longer than its work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..ops.core.plan import Plan
from ..ops.movement.multi_copy import MAX_SLICES, copy_slices
from .grouping import Group, Node
from .ir import Bind, Buffer, Extern, Kind, View
from .pieces import tensors_of
from .reuse import is_all_of

MOST_ELEMENTS = 2**22
"""A larger cast hides its launch, and would hold much memory out of turn."""


def _source_of(group: Group) -> Buffer | None:
    """If all that the group does is to cast one small buffer into another of the same layout."""
    if group.count > MOST_ELEMENTS or (len(group.accesses), len(group.loads)) != (1, 1):
        return None
    (loop,), ((part, access),) = group.accesses, group.loads
    source, result = part.data, loop.target.data
    if loop.value.kind is not Kind.CAST or loop.value.arguments != (part,) or loop.reduction is not None or loop.after:
        return None
    if part.arguments or loop.target.arguments or access != group.target(loop) or loop.value.dtype != result.dtype:
        return None
    if not all(
        [one.dtype.is_floating_point and not one.storage and is_all_of(one, access) for one in (source, result)]
    ):
        return None
    # Sizes that change would change the batches, and each new one is another kernel.
    sizes = [size for example in (tensors_of(result.origin) if result.origin else ()) for size in example.shape]
    return source if sizes and all([type(size) is int for size in sizes]) else None


def _batch(groups: Sequence[Group]) -> Extern:
    sources, results = [group.reads[0] for group in groups], [group.writes[0] for group in groups]

    def emit(plan: Plan, bind: Bind) -> list[object]:
        pairs = [
            (bind(View(result, (group.count,), (1,))), bind(View(source, (group.count,), (1,))))
            for group, source, result in zip(groups, sources, results, strict=True)
        ]
        copy_slices(plan, pairs)
        return []

    origins = [result.origin for result in results if result.origin]
    return Extern(origins[0], emit, sources, results, groups[0].order, casts=origins)


def with_casts_batched(nodes: Sequence[Node]) -> list[Node]:
    """Casts of the graph's inputs run as early as the first of a batch, and those that no step reads as its last."""
    written = {buffer for node in nodes for buffer in node.writes}
    read = {buffer for node in nodes for buffer in node.reads}
    overwritten = {buffer.root for buffer in written if buffer.storage}
    alike: defaultdict[tuple[object, ...], list[Group]] = defaultdict(list)
    for node in nodes:
        if not isinstance(node, Group) or (source := _source_of(node)) is None:
            continue
        if source not in written or not (node.writes[0] in read or source in overwritten):
            alike[source in written, source.dtype, node.writes[0].dtype].append(node)
    replaced: dict[Node, Node | None] = {}
    for (is_late, *_), groups in alike.items():
        for start in range(0, len(groups) - 1, MAX_SLICES):
            replaced |= dict.fromkeys(batch := groups[start : start + MAX_SLICES])
            replaced[batch[-1 if is_late else 0]] = _batch(batch)
    return [new for node in nodes if (new := replaced.get(node, node))]
