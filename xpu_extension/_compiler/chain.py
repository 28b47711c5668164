"""Running the parts of a graph in turn, with each value let go after its last use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Node

Link = tuple[Callable[[list[Any]], Sequence[Any]], Sequence[Node], Sequence[Node]]
"""A function, and the nodes whose values it takes and gives."""


def last_uses(steps: Sequence[Iterable[Node]], kept: Iterable[Any]) -> list[list[Node]]:
    """For each step, those of its sources that no later one needs."""
    seen, freed = set(kept), []
    for sources in reversed(steps):
        freed.append([source for source in sources if source not in seen])
        seen.update(sources)
    return freed[::-1]


def _picker(known: Sequence[Any], wanted: Iterable[Any]) -> Callable[[list[Any]], Sequence[Any]]:
    """From the values of the known nodes to those of the wanted ones, with no loop in Python."""
    places = {node: place for place, node in enumerate(known)}
    picked = [places[node] for node in wanted]
    if len(picked) > 1:
        return operator.itemgetter(*picked)
    return operator.itemgetter(slice(picked[0], picked[0] + 1) if picked else slice(0))


class Chain:
    def __init__(self, inputs: Sequence[Any], links: Sequence[Link], results: Sequence[Any]) -> None:
        alive = inputs
        self._steps = []
        """What to run, and what picks its inputs and the values that outlive it."""
        for (run, sources, outputs), freed in zip(links, last_uses([link[1] for link in links], results), strict=True):
            dead = set(freed)
            kept = [node for node in alive if node not in dead]
            self._steps.append((run, _picker(alive, sources), _picker(alive, kept)))
            alive = [*kept, *outputs]
        self._results = _picker(alive, results)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`."""
        values = inputs.copy()
        inputs.clear()
        for run, sources, kept in self._steps:
            given, values = list(sources(values)), list(kept(values))
            values += run(given)
        return list(self._results(values))
