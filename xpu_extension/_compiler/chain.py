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


def _picker(places: dict[Any, int], wanted: Iterable[Any]) -> Callable[[list[Any]], Sequence[Any]]:
    """From the values of all nodes to those of the wanted ones, with no loop in Python."""
    picked = [places[node] for node in wanted]
    if len(picked) > 1:
        return operator.itemgetter(*picked)
    return operator.itemgetter(slice(picked[0], picked[0] + 1) if picked else slice(0))


class Chain:
    def __init__(self, inputs: Sequence[Any], links: Sequence[Link], results: Sequence[Any]) -> None:
        places = {node: place for place, node in enumerate([*inputs, *[one for link in links for one in link[2]]])}
        self._steps = [
            (run, _picker(places, sources), [places[node] for node in freed])
            for (run, sources, _), freed in zip(links, last_uses([link[1] for link in links], results), strict=True)
        ]
        self._results = _picker(places, results)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`."""
        values = inputs.copy()
        inputs.clear()
        for run, sources, freed in self._steps:
            given = list(sources(values))
            for place in freed:
                values[place] = None
            values += run(given)
        return list(self._results(values))
