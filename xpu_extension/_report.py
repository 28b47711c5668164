"""What ran on Triton kernels, and what went to PyTorch and why."""

import threading
from collections import Counter

from ._selection import counted_under


class _Hits(Counter[str]):
    def __missing__(self, name: str) -> int:
        return sum(self.get(overload, 0) for overload in counted_under(name))


class Report:
    """Live counts for one block. Printing it gives a table."""

    __module__ = "xpu_extension"

    def __init__(self) -> None:
        self._hits: Counter[str] = _Hits.__new__(_Hits)
        self._fallbacks: Counter[tuple[str, str]] = Counter.__new__(Counter)
        self._lock = threading.Lock()
        self._note = ""

    @property
    def hits(self) -> Counter[str]:
        """Calls served, by overload. Indexing with a name such as "layer_norm" gives its forward calls."""
        return self._hits

    @property
    def fallbacks(self) -> Counter[tuple[str, str]]:
        """Calls left to PyTorch, by (overload, reason)."""
        return self._fallbacks

    def _count(self, overload: str, reason: str | None = None, calls: int = 1) -> None:
        with self._lock:
            if reason is None:
                self._hits[overload] = self._hits.get(overload, 0) + calls
            else:
                self._fallbacks[overload, reason] += calls

    def __repr__(self) -> str:
        hits, fallbacks = dict(self.hits), dict(self.fallbacks)
        rows = [("op", "Triton", "PyTorch", "reason")]
        for overload in sorted({*hits, *(overload for overload, _ in fallbacks)}):
            reasons = {reason: calls for (name, reason), calls in sorted(fallbacks.items()) if name == overload}
            why = ", ".join(f"{reason} ({calls})" for reason, calls in reasons.items())
            rows.append((overload, str(hits.get(overload, 0)), str(sum(reasons.values())), why))
        rows.append(("total", str(sum(hits.values())), str(sum(fallbacks.values())), ""))
        name, ours, native = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{row[0]:<{name}}  {row[1]:>{ours}}  {row[2]:>{native}}  {row[3]}".rstrip() for row in rows]
        return "\n".join([*lines, self._note] if self._note else lines)
