"""Cutting a piece where its layers repeat, so that a new shape is planned for one layer and not for each.

A cut stores the values that cross it. So it comes right after an op that stays whole, where the fewest of them would
otherwise have stayed in registers.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from .._compat import torch_symbols as symbols
from .._compat.torch_api import is_overload
from .._custom_ops.dropout_mask import dropout_mask
from .lowering.graph import Demand, base_of, demands_of, producer_of
from .lowering.rules import RULES
from .pieces import Piece, example_of, is_overwrite, piece_of, tensors_of

FEWEST_NODES = 200
"""A smaller piece is planned in about the time of a step."""
_FEWEST_LAYERS = 3
_PERIODS_TRIED = 32
_SYMBOL = re.compile(r"\b[su]\d+\b")
"""Each layer of a cache has one of its own for its length."""
_LAID_OUT = Demand.EXACT, Demand.PROMISED


class Layers(NamedTuple):
    inputs: list[Node]
    parts: list[tuple[Piece, Piece]]
    """Each in turn, with the first one that computes the same from its own inputs."""
    outputs: list[Node]


def _copied(piece: Piece) -> tuple[dict[Node, Node], list[Node]]:
    """In a graph of its own, where an op's results are taken apart at once and no mask names its seed by number."""
    graph, new = Graph(), dict[Node, Node]()
    for node in piece.inputs:
        new[node] = graph.placeholder(node.name)
        new[node].meta["val"] = example_of(node)
    for node in piece.nodes:
        for one in (node, *[user for user in node.users if user.target is operator.getitem]):
            new[one] = new.get(one) or graph.node_copy(one, new.__getitem__)
    graph.output([new[node] for node in piece.outputs])
    first = new[piece.nodes[0]]
    for mask in graph.find_nodes(op="call_function", target=dropout_mask):
        seeds, which = mask.all_input_nodes[0], mask.args[1]
        assert isinstance(which, int)
        with graph.inserting_before(first) if seeds.op == "placeholder" else graph.inserting_after(seeds):
            seed = graph.call_function(torch.ops.aten.slice.Tensor, (seeds, 0, which, which + 1))
        seed.meta["val"] = mask.meta["one_seed"]
        mask.args = seed, 0, *mask.args[2:]
    return new, [node for node in graph.nodes if node.op == "call_function"]


def _described(node: Node) -> str:
    tensors = [
        (one.dtype, one.device, one.shape, one.stride() if one.layout == torch.strided else one.layout)
        for one in tensors_of(node)
    ]
    return repr(tensors or example_of(node))


def _signatures(nodes: Sequence[Node]) -> dict[Node, int]:
    """Equal for nodes that differ at most in which nodes they take."""
    numbers: dict[Hashable, int] = {}
    signatures = {}
    for node in nodes:
        arguments = repr(map_arg((node.args, node.kwargs), lambda _: "node"))
        key = node.target, str(node.meta.get("original_aten")), arguments, _SYMBOL.sub("s", _described(node))
        signatures[node] = numbers.setdefault(key, len(numbers))
    return signatures


def _key(piece: Piece, signatures: dict[Node, int]) -> Hashable:
    places = {node: place for place, node in enumerate([*piece.inputs, *piece.nodes])}
    wiring = [repr(map_arg((node.args, node.kwargs), places.__getitem__)) for node in piece.nodes]
    outputs = [(places[node], node in piece.exact) for node in piece.outputs]
    numbers: dict[str, int] = {}
    sizes = _SYMBOL.sub(lambda name: f"s{numbers.setdefault(name[0], len(numbers))}", repr([*map(_described, places)]))
    return sizes, *map(signatures.__getitem__, piece.nodes), *wiring, *outputs


def _stays_whole(node: Node) -> bool:
    return is_overload(op := producer_of(node).target) and op not in RULES and bool(tensors_of(node))


class _Repetitions:
    def __init__(self, signatures: dict[Node, int], stored: Collection[Node]) -> None:
        nodes, self._sequence = list(signatures), list(signatures.values())
        places = {node: place for place, node in enumerate(nodes)}
        self._cuts = [
            places[following]
            for last, following in itertools.pairwise(nodes)
            if _stays_whole(last) and following.target is not operator.getitem
        ]
        self._computed = [
            (places[node], max([places.get(user, 0) for user in node.users], default=0), _bytes(node))
            for node in nodes
            if (base := base_of(node)).target in RULES and base not in stored
        ]

    def cuts_within(self, start: int, end: int) -> list[int]:
        """At both ends of each repetition. An encoder and its decoder have one kind each."""
        cuts = [cut for cut in self._cuts if start <= cut <= end]
        for quarters in (2, 1, 3) if cuts and end - start >= FEWEST_NODES else ():
            if found := self._like_the_one_at(cuts[len(cuts) * quarters // 4], cuts):
                return [*self.cuts_within(start, found[0]), *found, *self.cuts_within(found[-1], end)]
        return []

    def _like_the_one_at(self, anchor: int, cuts: list[int]) -> list[int]:
        sequence = self._sequence
        periods = [cut - anchor for cut in cuts if cut > anchor and sequence[cut - 1] == sequence[anchor - 1]]
        stretch = sequence[cuts[0] : cuts[-1]]
        period = max(periods[:_PERIODS_TRIED], key=lambda by: sum(map(operator.eq, stretch, stretch[by:])), default=0)
        if not period:
            return []
        start = min([cut for cut in cuts if anchor - period < cut <= anchor], key=self._bytes_across)
        pattern, found = sequence[start : start + period], list[int]()
        for cut in cuts:
            if (not found or cut >= found[-1]) and sequence[cut : cut + period] == pattern and cut + period in cuts:
                found += cut, cut + period
        return found if len(found) >= 2 * _FEWEST_LAYERS else []

    def _bytes_across(self, cut: int) -> int:
        return sum([size for made, used, size in self._computed if made < cut <= used])


def _bytes(node: Node) -> int:
    return sum([math.prod([symbols.hint_of(size, 1) for size in one.shape]) * one.itemsize for one in tensors_of(node)])


def layers_of(piece: Piece) -> Layers | None:
    """None unless that spares half of the planning."""
    if len(piece.nodes) < FEWEST_NODES or any(map(is_overwrite, piece.nodes)):
        return None
    new, nodes = _copied(piece)
    inputs, outputs, exact = [[new[node] for node in some] for some in (piece.inputs, piece.outputs, piece.exact)]
    demands = demands_of(Piece(nodes, inputs, outputs, frozenset(exact), piece.place))[0]
    signatures = _signatures(nodes)
    if not (cuts := _Repetitions(signatures, demands).cuts_within(0, len(nodes))):
        return None
    binders: dict[Any, Node] = {symbol: node for node in inputs[::-1] for symbol in symbols.bound_by(example_of(node))}
    firsts: dict[Hashable, Piece] = {}
    parts = []
    for start, end in itertools.pairwise(sorted({0, *cuts, len(nodes)})):
        part = piece_of(nodes[start:end], binders, ())
        # A later part may return a view of it, or pass one to an op that needs the promised strides.
        part.exact = frozenset([one for one in part.outputs if demands.get(base_of(one)) in _LAID_OUT])
        part.place = piece.place
        parts.append((part, firsts.setdefault(_key(part, signatures), part)))
    distinct = sum([len(one.nodes) for one in firsts.values()])
    return Layers(inputs, parts, outputs) if 2 * distinct <= len(nodes) else None
