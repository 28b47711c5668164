"""What ran on Triton kernels, and what went to PyTorch and why."""

from __future__ import annotations

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from .checking import Findings, Mismatch
from .selection import counted_under

Outcome = str | tuple[str, str]
"""A hit is named by its overload, and a fallback by (overload, reason)."""

Totals = Callable[[], Mapping[Outcome, int]]

_lock = threading.RLock()


class _LiveCounter(Counter[Any]):
    """Launchers count where it is cheapest for them, and this catches up before each read. Its copies stand still."""

    _totals: Totals | None = None
    _kind: type
    _seen: dict[Outcome, int]

    @classmethod
    def following(cls, totals: Totals, kind: type) -> _LiveCounter:
        counter = cls()
        counter._totals, counter._kind, counter._seen = totals, kind, {}
        return counter

    def catch_up(self) -> None:
        if self._totals is None:
            return
        with _lock:
            for outcome, total in self._totals().items():
                if isinstance(outcome, self._kind) and (new := total - self._seen.get(outcome, 0)):
                    self[outcome] = dict.get(self, outcome, 0) + new
                    self._seen[outcome] = total

    def __missing__(self, name: object) -> int:
        if isinstance(name, tuple) and name:
            overloads = counted_under(name[0])
            return 0 if name[0] in overloads else sum(self.get((overload, *name[1:]), 0) for overload in overloads)
        return sum(self.get(overload, 0) for overload in counted_under(name))

    def __repr__(self) -> str:
        return repr(Counter(dict(self.items())))


def _catching_up(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: _LiveCounter, *args: Any) -> Any:
        for counter in (self, *args):
            if isinstance(counter, _LiveCounter):
                counter.catch_up()
        return method(self, *args)

    return read


for _name in (
    "__contains__",
    "__eq__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__ne__",
    "clear",
    "get",
    "items",
    "keys",
    "values",
):
    setattr(_LiveCounter, _name, _catching_up(getattr(dict, _name)))


class Report:
    """Live counts for one block. Printing it gives a table."""

    __module__ = "xpu_extension"

    def __init__(self, totals: Totals = dict, note: str = "", findings: Findings | None = None) -> None:
        self._totals, self._note, self._findings = totals, note, findings
        self._counters: dict[type, Counter[Any]] = {}

    @property
    def hits(self) -> Counter[str]:
        """Calls served, by overload. Indexing with a name such as "layer_norm" gives its forward calls."""
        return self._counter(str)

    @property
    def fallbacks(self) -> Counter[tuple[str, str]]:
        """Calls of our ops that were left to PyTorch, by (overload, reason). A common name can stand for the first."""
        return self._counter(tuple)

    @property
    def mismatches(self) -> list[Mismatch]:
        """With `check=True`, the kinds of call whose results differed from PyTorch's."""
        return list(self._findings.mismatches.values()) if self._findings else []

    def _counter(self, kind: type) -> Counter[Any]:
        if (counter := self._counters.get(kind)) is None:
            counter = self._counters.setdefault(kind, _LiveCounter.following(self._totals, kind))
        len(counter)  # catches up, for readers such as `json` that look at a dict's storage directly
        return counter

    def __reduce__(self) -> tuple[Any, ...]:
        totals: dict[Any, int] = dict([*self.hits.items(), *self.fallbacks.items()])
        return Report, (totals.copy, self._note, self._findings)

    def __repr__(self) -> str:
        hits, fallbacks = dict(self.hits), dict(self.fallbacks)
        rows = [("op", "served", "fallbacks", "reason")]
        for overload in sorted({*hits, *(overload for overload, _ in fallbacks)}):
            reasons = {reason: calls for (name, reason), calls in sorted(fallbacks.items()) if name == overload}
            why = ", ".join(f"{reason} ({calls})" for reason, calls in reasons.items())
            rows.append((overload, str(hits.get(overload, 0)), str(sum(reasons.values())), why))
        rows.append(("total", str(sum(hits.values())), str(sum(fallbacks.values())), ""))
        name, ours, native = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{row[0]:<{name}}  {row[1]:>{ours}}  {row[2]:>{native}}  {row[3]}".rstrip() for row in rows]
        return "\n".join([*lines, *map(str, filter(None, (self._note, self._findings)))])


def as_json(report: Report) -> dict[str, Any]:
    fallbacks = sorted(report.fallbacks.items())
    return {
        "hits": dict(sorted(report.hits.items())),
        "fallbacks": [{"op": overload, "reason": reason, "calls": calls} for (overload, reason), calls in fallbacks],
        "mismatches": [dataclasses.asdict(mismatch) for mismatch in report.mismatches],
        "note": report._note or None,
    }
