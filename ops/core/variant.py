"""Splitting a launch into what is compiled and what is passed at run time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

from .exact import exact
from .language import jit
from .plan import Kind, Launch, Number, Operand, ScalarArgument, Tensor

Argument = Tensor | ScalarArgument | Number
_AT_RUN_TIME = frozenset([Tensor, ScalarArgument, Number])
_UNAMBIGUOUS = frozenset([int, str, type(None), torch.dtype, jit])


@dataclass(frozen=True, eq=False, slots=True)
class _Constant:
    """There is one for each `exact` value, so that 1.0 and True do not find the kernel that was compiled for 1."""

    value: Any


_constants: dict[Hashable, _Constant] = {}
_BOOLS = _Constant(False), _Constant(True)


class Variant(NamedTuple):
    """One compilation of a kernel. `parameters` mirror the launch's arguments, and `leaves` reads them."""

    kernel: Any
    parameters: tuple[Any, ...]
    warps: int
    fuse_multiply_add: bool


def split(launch: Launch) -> tuple[Variant, list[Argument]]:
    """The run-time arguments come flattened, in the order that the compiled kernel takes them."""
    arguments: list[Argument] = []
    parameters = _strip(launch.arguments, arguments)
    return Variant(launch.kernel, parameters, launch.warps, launch.fuse_multiply_add), arguments


def _strip(items: Sequence[Any], arguments: list[Argument]) -> tuple[Any, ...]:
    parameters = []
    for item in items:
        kind = type(item)
        if kind in _UNAMBIGUOUS:
            pass
        elif kind is Operand:
            arguments.append(item.tensor)
            arguments += item.numbers
            item = (item.tensor.kind, *item.kinds)
        elif kind in _AT_RUN_TIME:
            arguments.append(item)
            item = item.kind
        elif kind is bool:
            item = _BOOLS[item]
        elif kind is tuple or kind is list:
            item = _strip(item, arguments)
        elif hasattr(kind, "_fields"):
            item = tuple.__new__(kind, _strip(item, arguments))
        elif not isinstance(item, Enum):
            item = _constants.setdefault(exact(item), _Constant(item))
        parameters.append(item)
    return tuple(parameters)


def leaves(parameters: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each kind or constant, with its position in the nested tuples."""
    for index, item in enumerate(parameters):
        if isinstance(item, tuple):
            yield from leaves(item, (*path, index))
        else:
            yield (*path, index), item.value if type(item) is _Constant else item


def kinds(variant: Variant) -> list[Kind]:
    return [item for _, item in leaves(variant.parameters) if isinstance(item, Kind)]


def nest(parameters: tuple[Any, ...], values: Iterator[Any]) -> tuple[Any, ...]:
    """The shape of `parameters`, with the next of `values` in place of each kind or constant."""
    items = [nest(item, values) if isinstance(item, tuple) else next(values) for item in parameters]
    return tuple.__new__(type(parameters), items)
