"""From the names that users give to ATen overloads."""

import difflib
import functools
from collections.abc import Iterable

Names = str | Iterable[str] | None


@functools.cache
def _overloads_by_name() -> dict[str, frozenset[str]]:
    # Imported on first use, because it brings in Triton.
    from .ops import OPS

    table = {overload: frozenset([overload]) for overload in OPS}
    for op in OPS.values():
        for name in op.names:
            table[name] = table.get(name, frozenset()) | {op.overload}
    return table


@functools.cache
def all_overloads() -> frozenset[str]:
    return frozenset().union(*_overloads_by_name().values())


@functools.cache
def _standalone_overloads() -> frozenset[str]:
    from .ops import OPS

    return frozenset(op.overload for op in OPS.values() if op.standalone)


def registered_ops() -> list[str]:
    """Every name that `include` and `exclude` accept: the ATen overloads, and the names that users know them by."""
    return sorted(_overloads_by_name())


def counted_under(name: object) -> list[str]:
    """The forward overloads whose hits make up those of `name`."""
    from .ops import OPS

    return [op.overload for op in OPS.values() if name in op.names and not op.backward]


def select(include: Names, exclude: Names) -> frozenset[str]:
    """A call of a standalone op asks for its kernel, so `include` need not name it."""
    chosen = all_overloads() if include is None else _resolve(include, "include") | _standalone_overloads()
    return chosen if exclude is None else chosen - _resolve(exclude, "exclude")


def _resolve(names: str | Iterable[str], argument: str) -> frozenset[str]:
    table = _overloads_by_name()
    overloads: frozenset[str] = frozenset()
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes op names such as 'add' or 'add.Tensor', not {name!r}")
        plain = name.removeprefix("aten::").removeprefix("aten.").removesuffix(".default")
        if plain not in table:
            nearest = difflib.get_close_matches(plain, table) or difflib.get_close_matches(plain, table, cutoff=0)
            raise ValueError(
                f"{argument}: unknown op {name!r}. Nearest: {', '.join(nearest)}. See xpu_extension.registered_ops()."
            )
        overloads |= table[plain]
    return overloads
