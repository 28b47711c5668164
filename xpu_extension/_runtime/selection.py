"""From the names that users give to ATen overloads."""

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass

Names = str | Iterable[str] | None


@dataclass(frozen=True, slots=True)
class Selection:
    """The overloads that a block serves. Without `include`, that takes in those that are registered later."""

    listed: frozenset[str] = frozenset()
    inverted: bool = False
    """The listed ones are those that it does not serve."""

    def __contains__(self, overload: str) -> bool:
        return (overload in self.listed) != self.inverted


EVERY_OP = Selection(inverted=True)


@functools.cache
def _overloads_by_name() -> dict[str, frozenset[str]]:
    # Imported on first use, because it brings in Triton.
    from ..ops import OPS

    table = {overload: frozenset([overload]) for overload in OPS}
    for op in OPS.values():
        for name in op.names:
            table[name] = table.get(name, frozenset()) | {op.overload}
    return table


def forget_names() -> None:
    """After the registry has changed."""
    _overloads_by_name.cache_clear()


@functools.cache
def _standalone_overloads() -> frozenset[str]:
    from ..ops import OPS

    return frozenset(op.overload for op in OPS.values() if op.standalone)


def registered_ops() -> list[str]:
    """Every name that `include` and `exclude` accept: the ATen overloads, and the names that users know them by."""
    return sorted(_overloads_by_name())


def counted_under(name: object) -> list[str]:
    """The forward overloads whose hits make up those of `name`."""
    from ..ops import OPS

    return [op.overload for op in OPS.values() if name in op.names and not op.backward]


def select(include: Names, exclude: Names) -> Selection:
    """A call of a standalone op asks for its kernel, so `include` need not name it."""
    included = None if include is None else _resolve(include, "include") | _standalone_overloads()
    excluded = frozenset() if exclude is None else _resolve(exclude, "exclude")
    return Selection(excluded, inverted=True) if included is None else Selection(included - excluded)


def plain_name(name: str) -> str:
    return name.removeprefix("aten::").removeprefix("aten.").removesuffix(".default")


def nearest(name: str, names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(difflib.get_close_matches(name, names) or difflib.get_close_matches(name, names, cutoff=0))


def _resolve(names: str | Iterable[str], argument: str) -> frozenset[str]:
    table = _overloads_by_name()
    overloads: frozenset[str] = frozenset()
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes op names such as 'add' or 'add.Tensor', not {name!r}")
        if (plain := plain_name(name)) not in table:
            raise ValueError(
                f"{argument}: unknown op {name!r}. Nearest: {nearest(plain, table)}. "
                "See xpu_extension.registered_ops()."
            )
        overloads |= table[plain]
    return overloads
