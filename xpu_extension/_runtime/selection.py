"""From the names that users give to ATen overloads."""

import difflib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

Names = str | Iterable[str] | None

_NAMESPACES = re.compile(r"^((torch|ops|aten|nn|functional|f|tensor|linalg|special|xpu_extension)(\.|::))+")
_BETWEEN_WORDS = re.compile(r"(?<=[a-z0-9])[-_\s]+(?=[a-z0-9])")
"""A leading or a trailing underscore stays, since it names another op."""
_OF_A_MODULE = re.compile(r"([123]d|loss)$")
"""As in `BatchNorm2d` and `CrossEntropyLoss`."""
_SYNONYMS = {"upsample": "interpolate", "concat": "cat", "concatenate": "cat"}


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


@functools.cache
def _names_by_spelling() -> dict[str, str]:
    return {spelling_of(name): name for name in _overloads_by_name()}


def spelling_of(name: str) -> str:
    """What is the same in all the ways that people write a name."""
    return _BETWEEN_WORDS.sub("", _NAMESPACES.sub("", name.strip().lower()).removesuffix(".default"))


def registered_name(typed: str) -> str | None:
    """The one of `registered_ops()` that is meant, as "layer_norm" is by "nn.LayerNorm"."""
    if typed in _overloads_by_name():
        return typed
    known, spelling = _names_by_spelling(), spelling_of(typed)
    return known.get(spelling) or known.get(_OF_A_MODULE.sub("", spelling)) or _SYNONYMS.get(spelling)


def forget_names() -> None:
    """After the registry has changed."""
    _overloads_by_name.cache_clear()
    _names_by_spelling.cache_clear()


@functools.cache
def _standalone_overloads() -> frozenset[str]:
    from ..ops import OPS

    return frozenset(op.overload for op in OPS.values() if op.standalone)


def registered_ops() -> list[str]:
    """Every name that `include` and `exclude` accept: the ATen overloads, and the names that users know them by."""
    return sorted(_overloads_by_name())


def counted_under(name: object) -> list[str]:
    """The overloads whose calls make up those of `name`: a common name's forward ones, or else the one so named."""
    from ..ops import OPS

    if not isinstance(name, str) or (meant := registered_name(name)) is None:
        return []
    return [op.overload for op in OPS.values() if meant in op.names and not op.backward] or [meant]


def select(include: Names, exclude: Names) -> Selection:
    """A call of a standalone op asks for its kernel, so `include` need not name it."""
    included = None if include is None else _resolve(include, "include") | _standalone_overloads()
    excluded = frozenset() if exclude is None else _resolve(exclude, "exclude", may_be_blank=True)
    return Selection(excluded, inverted=True) if included is None else Selection(included - excluded)


def plain_name(name: str) -> str:
    return name.removeprefix("aten::").removeprefix("aten.").removesuffix(".default")


def nearest(name: str, names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(difflib.get_close_matches(name, names) or difflib.get_close_matches(name, names, cutoff=0))


def _split_names(text: str) -> list[str]:
    """Commas part a list, and so do spaces, unless the words make one name. Quotes and brackets mean nothing."""
    items = [item.strip() for item in re.sub(r"""['"`()\[\]{}]""", "", text).replace(";", ",").split(",")]
    return [name for item in items for name in ([item] if registered_name(item) else item.split())]


def _resolve(names: str | Iterable[str], argument: str, may_be_blank: bool = False) -> frozenset[str]:
    table = _overloads_by_name()
    overloads: frozenset[str] = frozenset()
    texts = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{argument} takes op names as text, such as 'add' or 'add.Tensor', not {text!r}")
        for typed in [text] if text in table else _split_names(text):
            if (name := registered_name(typed)) is None:
                known = _names_by_spelling()
                similar = ", ".join(known[spelling] for spelling in nearest(spelling_of(typed), known).split(", "))
                raise ValueError(
                    f"{argument}: unknown op {typed!r}. Nearest: {similar}. See xpu_extension.registered_ops()."
                )
            overloads |= table[name]
    if texts and not overloads and not may_be_blank:
        raise ValueError(f"{argument}: {names!r} names no op")
    return overloads
