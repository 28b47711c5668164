"""The table from an op to the function that lowers it, and what such a function is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...ops.core.plan import Device
from ..ir import Value
from ..program import Program


class Context(NamedTuple):
    program: Program
    device: Device
    op: Any
    dtype: torch.dtype
    """Of the op's first result, as is the shape."""
    shape: tuple[int, ...]


Rule = Callable[..., Value | Sequence[Value] | None]
"""Takes a `Context` and the op's arguments in schema order, with a `Value` for each tensor. None keeps it whole."""

R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}


def lowers(*ops: Any) -> Callable[[R], R]:
    def add(rule: R) -> R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add
