"""The order of a graph's steps. Externs keep theirs, and groups run when that holds the least memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from .grouping import Group, Node
from .ir import Buffer, Extern, Loop, Step


def needed(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    """Without the loops whose results nothing takes."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, Extern) or not wanted.isdisjoint(step.writes):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def order_overwrites(steps: Sequence[Step], overwrites: Sequence[Loop]) -> None:
    """An input is overwritten only after every step that reads it."""
    readers: defaultdict[Buffer, list[Buffer]] = defaultdict(list)
    for step in steps if overwrites else ():
        for buffer in step.reads:
            readers[buffer.root] += step.writes
    for loop in overwrites:
        loop.after += readers[loop.target.data.root]


def _size(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


def scheduled(nodes: Sequence[Node], outputs: Collection[Buffer]) -> list[Node]:
    """A group waits until its results are needed, unless it frees as much as it takes."""
    producers = {buffer: node for node in nodes for buffer in node.writes}
    readers: defaultdict[Buffer, dict[Node, None]] = defaultdict(dict)
    for node in nodes:
        for buffer in node.reads:
            readers[buffer][node] = None
    done: dict[Node, None] = {}

    def missing(node: Node) -> list[Node]:
        return [producers[buffer] for buffer in node.reads if buffer in producers and producers[buffer] not in done]

    def pays(group: Group) -> bool:
        freed = [buffer for buffer in group.reads if len(readers[buffer]) == 1 and buffer not in outputs]
        taken = [buffer for buffer in group.writes if readers[buffer] or buffer in outputs]
        return sum(map(_size, freed)) >= sum(map(_size, taken))

    for wanted in sorted(nodes, key=lambda node: (isinstance(node, Group), node.order)):
        pending = [wanted]
        while pending:
            if (node := pending.pop()) in done:
                continue
            if before := missing(node):
                pending += [node, *before[::-1]]
                continue
            done[node] = None
            for buffer in node.reads:
                del readers[buffer][node]
            others = {other: None for buffer in (*node.reads, *node.writes) for other in readers[buffer]}
            pending += [other for other in others if isinstance(other, Group) and not missing(other) and pays(other)]
    return list(done)
