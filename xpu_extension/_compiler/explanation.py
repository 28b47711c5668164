"""What `explain` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._runtime.report import Outcome
from .changing_sizes import FOLLOWS_DATA
from .function import Captured
from .graph import CompiledGraph, PieceRunner
from .planning import Planned

MOST_SHOWN = 12


class Group(NamedTuple):
    form: str
    """"map", "row", "column" or "indirect"."""
    ops: tuple[str, ...]
    source: str
    """Its body in Triton."""


class Graph(NamedTuple):
    region: str
    """The function that it was captured from."""
    role: str
    """"forward", "backward" or "inference"."""
    groups: list[Group]
    not_fused: Counter[tuple[str, str]]
    """By (op, reason)."""


def _name(op: object) -> str:
    return str(getattr(op, "__name__", op)).removeprefix("aten.").partition(".")[0]


def _graph(region: str, graph: CompiledGraph) -> Graph:
    groups, not_fused = [], Counter[tuple[str, str]]()
    for part in graph.parts:
        if not isinstance(part, PieceRunner):
            not_fused[_name(part.target), "it needs Python"] += 1
        elif isinstance(planned := part.last, Planned):
            fused = [group for group in planned.groups if not group.finishes]
            groups += [Group(one.form, tuple([_name(node.target) for node in one.nodes]), one.body) for one in fused]
            for (op, reason), count in planned.whole.items():
                not_fused[_name(op), reason] += count
        else:
            not_fused["every op", planned or "it has not run yet"] += len(part.piece.nodes)
    return Graph(region, graph.role, groups, not_fused)


def _is_waiting(graph: CompiledGraph) -> bool:
    return graph.role == "backward" and not any([runner.last for runner in graph.runners])


def _logits(region: str, outcomes: Counter[Outcome]) -> str:
    counts = [f"{'deferred' if isinstance(one, str) else one[1]} ({count})" for one, count in outcomes.items()]
    return f"Logits in {region}: {', '.join(counts)}"


class Explanation(NamedTuple):
    """Printing it gives a summary. Each graph is told as it last ran."""

    graphs: list[Graph]
    notes: list[str]
    """The graph breaks, the functions that run as they are, and what became of logits."""

    @classmethod
    def of(cls, compiled: Sequence[Captured | None]) -> Explanation:
        if not any(compiled):
            return cls([], ["It has not run since it was compiled." if compiled else "It is not compiled."])
        captures = dict.fromkeys([capture for one in compiled if one for capture in list(one.captures)])
        notes = [f"Graph break in {one.name}: {one.ends_with}" for one in captures if one.ends_with]
        notes += [f"{name} runs as it is: {why}" for one in compiled if one for name, why in one.uncaptured.items()]
        notes += [f"A graph of {one.name} runs as it is: {FOLLOWS_DATA}" for one in captures if one.sizes.follows_data]
        notes += [_logits(one.name, one.tail.outcomes) for one in captures if one.tail.outcomes]
        in_use = [one for one in captures if not one.sizes.follows_data]
        graphs = [_graph(one.name, graph) for one in in_use for graph in one.graphs if not _is_waiting(graph)]
        return cls(graphs, list(dict.fromkeys(notes)))

    def __repr__(self) -> str:
        groups = [group for graph in self.graphs for group in graph.groups]
        totals = {
            "regions": len({graph.region for graph in self.graphs}),
            "graphs": len(self.graphs),
            "fused groups": len(groups),
            "distinct kernels": len({group.source for group in groups}),
        }
        heading = ", ".join([f"{count} {name[: -1 if count == 1 else None]}" for name, count in totals.items()])
        return "\n".join([heading, *[line for graph in self.graphs for line in _lines(graph)], *self.notes])


def _lines(graph: Graph) -> Iterator[str]:
    yield f"{graph.region}, {graph.role}"
    kinds = Counter([(group.form, ", ".join(dict.fromkeys(group.ops)) or "copy") for group in graph.groups])
    for (form, ops), count in kinds.most_common(MOST_SHOWN):
        yield f"{count:>5}  {form:<8}  {ops}"
    if len(kinds) > MOST_SHOWN:
        yield f"{sum([count for _, count in kinds.most_common()[MOST_SHOWN:]]):>5}  other groups"
    for reason in dict.fromkeys([reason for _, reason in graph.not_fused]):
        ops = ", ".join([f"{op} ({count})" for (op, why), count in graph.not_fused.most_common() if why == reason])
        yield f"       not fused, {reason}: {ops}"
