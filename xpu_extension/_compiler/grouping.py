"""Which loops share a launch. Merges are greedy, by the bytes that each saves, and never make a cycle."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from .access import Access, common_sizes, compose, in_order, inverse, strides_along
from .ir import Buffer, Expression, Extern, Kind, Loop
from .program import bytes_read

MAX_TENSORS = 32
"""In one group. Each takes registers."""
MAX_DISTANCE = 64
"""Between loops that only share a source. Further apart, merging them keeps too much else alive."""
MAX_WIDTH_WITH_SUMS = 4096
"""Of a row that shares the registers with sums down its columns."""

Accesses = dict[Loop, dict[Expression, Access]]


class Space(NamedTuple):
    """A group's iteration space. Dimensions are numbered from the fastest in the loops' own order."""

    sizes: list[int]
    across: frozenset[int]
    """The dimensions that are reduced in registers."""
    down: frozenset[int]
    """Those that are reduced through partial results."""

    def count(self, dims: Iterable[int]) -> int:
        return math.prod([self.sizes[dim] for dim in dims])

    def strides(self, access: Access) -> list[int]:
        strides = strides_along(access, self.sizes)
        assert strides is not None
        return strides

    def broadcast(self, access: Access) -> frozenset[int]:
        return frozenset([dim for dim, stride in enumerate(self.strides(access)) if not stride])


class Group:
    """Loops on one iteration space, with every access restated for that space."""

    def __init__(self, accesses: Accesses, count: int) -> None:
        self.accesses, self.count = dict(sorted(accesses.items(), key=lambda item: item[0].order)), count
        self.order = next(reversed(self.accesses)).order
        self.producers = {buffer: loop for loop in self.accesses for buffer in loop.writes}
        self.loads = [
            (part, access)
            for loop, own in self.accesses.items()
            for part, access in own.items()
            if part.kind is Kind.LOAD and part is not loop.target
        ]
        needed = [part.data for part, _ in self.loads] + [buffer for loop in accesses for buffer in loop.after]
        self.reads = [buffer for buffer in dict.fromkeys(needed) if buffer not in self.producers]
        self.writes = list(self.producers)
        self.is_final = False

    @classmethod
    def of(cls, loop: Loop) -> Group:
        return cls({loop: {part: part.access for part in loop.parts() if part.access}}, loop.count)

    def target(self, loop: Loop) -> Access:
        return self.accesses[loop][loop.target]

    def space(self) -> Space | None:
        """None if the loops have no dimensions in common, or reduce in ways that one kernel cannot."""
        sizes = common_sizes({access for own in self.accesses.values() for access in own.values()})
        if sizes is None:
            return None
        space, across, down = Space(sizes, frozenset(), frozenset()), set[frozenset[int]](), set[frozenset[int]]()
        for loop in self.accesses:
            if not loop.target.lookups and (dims := space.broadcast(self.target(loop))):
                (down if loop.reduction is not None and not loop.in_registers else across).add(dims)
        row = next(iter(across), frozenset())
        shared = frozenset.intersection(*down) - row if down else frozenset()
        is_worthwhile = down == {shared} or space.count(shared) >= 16
        if len(across) > 1 or (down and not (is_worthwhile and space.count(row) <= MAX_WIDTH_WITH_SUMS)):
            return None
        return Space(sizes, row, shared)

    def is_valid(self) -> bool:
        """Whether each element needs of the others only what is in the same program's registers."""
        overwritten = {buffer.storage: loop for buffer, loop in self.producers.items() if buffer.storage}
        for part, access in self.loads:
            if loop := self.producers.get(part.data) or overwritten.get(part.data.root):
                is_whole = not loop.target.lookups and (loop.reduction is None or loop.in_registers)
                if not is_whole or part.lookups or access != self.target(loop) or part.data.storage:
                    return False
        if any([buffer.storage in self.producers for buffer in self.producers]):
            return False
        if len(self.reads) + len(self.writes) > MAX_TENSORS:
            return False
        reduces = any([loop.reduction is not None or loop.target.lookups for loop in self.accesses])
        if (space := self.space()) is None:
            return not (reduces or any([self.target(one).broadcasts for one in self.accesses]))
        return bool(space.across) or not space.down or not self._transposes(space)

    def _transposes(self, space: Space) -> bool:
        """In a reduction's tile, a map that does so moves single elements, and is several times slower than alone."""
        written = [at for loop in self.accesses if not (at := self.target(loop)).broadcasts]
        whole = [space.strides(at) for at in (*written, *[at for _, at in self.loads]) if not at.broadcasts]
        return bool(written) and len({strides.index(min(strides)) for strides in whole}) > 1

    def touched(self) -> Iterator[tuple[Expression, Access]]:
        yield from [(part, access) for part, access in self.loads if not part.arguments]
        yield from [(loop.target, self.target(loop)) for loop in self.accesses if not loop.target.lookups]


Node = Group | Extern


def _joined(wide: Group, other: Group, move: Access | None) -> Group | None:
    """`move` gives, for each element of `wide`, the one of `other` that goes with it."""
    if move is None or move.distinct != other.count or move.offset:
        return None
    # A loop with one element for each row runs again on every column, which only a map can bear.
    if move.broadcasts and not (
        any([one.in_registers or (one.reduction is not None and not move.dims[0][1]) for one in wide.accesses])
        and all([loop.reduction is None and not loop.target.lookups for loop in other.accesses])
    ):
        return None
    accesses = dict(wide.accesses)
    for loop, own in other.accesses.items():
        moved = {part: compose(move, access) for part, access in own.items()}
        if None in moved.values():
            return None
        accesses[loop] = moved  # type: ignore[assignment]
    group = Group(accesses, wide.count)
    return group if group.is_valid() else None


def _merged(a: Group, b: Group) -> Group | None:
    """The two are lined up by a buffer that both touch, or else element by element."""
    wide, other = (a, b) if a.count >= b.count else (b, a)
    theirs = {part.data: back for part, access in other.touched() if (back := inverse(access))}
    shared = sorted([one for one in wide.touched() if one[0].data in theirs], key=lambda one: -bytes_read(*one))
    moves = [compose(access, theirs[part.data]) for part, access in shared if _is_all(access, theirs[part.data])]
    for move in dict.fromkeys([*moves, in_order(wide.count)]):
        if group := _joined(wide, other, move):
            return group
    return None


def _is_all(access: Access, back: Access) -> bool:
    """Whether it reaches exactly the elements that `back` is defined on."""
    return not access.offset and sum([(size - 1) * stride for size, stride in access.dims]) + 1 == back.distinct


class _Graph:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.producer: dict[Buffer, Node] = {}
        self.readers: defaultdict[Buffer, dict[Node, None]] = defaultdict(dict)
        self.nodes: dict[Node, None] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        self.nodes[node] = None
        self.producer |= dict.fromkeys(node.writes, node)
        for buffer in node.reads:
            self.readers[buffer][node] = None

    def remove(self, node: Node) -> None:
        del self.nodes[node]
        for buffer in node.reads:
            del self.readers[buffer][node]

    def leads_through_another(self, start: Node, end: Node) -> bool:
        """Whether some third node needs `start` and is needed by `end`."""
        pending, seen = [start], {start}
        while pending:
            node = pending.pop()
            for buffer in node.writes:
                for reader in self.readers[buffer]:
                    if reader is end and node is not start:
                        return True
                    if reader is not end and reader not in seen:
                        seen.add(reader)
                        pending.append(reader)
        return False

    def partners(self, group: Group) -> list[Group]:
        """Those with which it would save the most come first."""
        saved: defaultdict[Group, int] = defaultdict(int)
        for buffer, size in {part.data: bytes_read(part, access) for part, access in group.loads}.items():
            if isinstance(producer := self.producer.get(buffer), Group):
                saved[producer] += 2 * size
            for reader in self.readers[buffer] if size >= group.count else ():
                if isinstance(reader, Group) and abs(reader.order - group.order) <= MAX_DISTANCE:
                    saved[reader] += size
        return sorted(
            [other for other in saved if other is not group and not other.is_final], key=lambda other: -saved[other]
        )


def side_by_side(nodes: Sequence[Node], sources: Collection[Buffer]) -> list[Node]:
    """With the groups that read only those sources merged, though that saves no more than a launch."""
    merged: list[Node] = []
    for node in nodes:
        if isinstance(node, Group) and all([buffer in sources for buffer in node.reads]):
            first = merged[0] if merged else None
            joined = _merged(first, node) if isinstance(first, Group) else None
            merged[: 1 if joined else 0] = [joined or node]
        else:
            merged.append(node)
    return merged


def grouped(nodes: Sequence[Node]) -> list[Node]:
    """`nodes` come in an order in which they could run, so no later one lies on a path between two that are merged."""
    graph = _Graph(())
    for node in nodes:
        graph.add(node)
        while isinstance(node, Group) and not node.is_final:
            for other in graph.partners(node):
                is_cycle = graph.leads_through_another(other, node) or graph.leads_through_another(node, other)
                if not is_cycle and (merged := _merged(other, node)):
                    graph.remove(other)
                    graph.remove(node)
                    graph.add(node := merged)
                    break
            else:
                break
    return list(graph.nodes)
