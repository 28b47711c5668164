"""The two kinds of value that a traced forward can hold: plain ones, and proxies for all others.

A plain value is immutable and computes from its arguments alone, so the forward may do as it likes with it. A proxy
passes everything on to its `Target`, which refuses whatever it does not know how to record or to guard.
"""

from __future__ import annotations

import math
from types import BuiltinFunctionType, EllipsisType, NoneType, NotImplementedType, UnionType
from typing import Any

import numpy as np
import torch

from .graph import Unrecognised

_PLAIN_TYPES = {
    *(NoneType, EllipsisType, NotImplementedType, UnionType, bool, int, float, str, np.float64, np.int64),
    *(torch.dtype, torch.device, torch.Size),
}
_PURE = {
    id(function): function
    for function in (
        *_PLAIN_TYPES,
        *(tuple, list, dict, slice, range, enumerate, zip, reversed, iter, next, len, AttributeError),
        *(abs, all, any, divmod, max, min, pow, round, sum, np.sqrt),
        *(function for function in vars(math).values() if type(function) is BuiltinFunctionType),
    )
}
ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) is tuple else type(value) in _PLAIN_TYPES or id(value) in _PURE


class Target:
    """What a proxy stands for. It has a `value` and a `source` if it exists outside the trace."""

    label: str
    """Its name in a reason."""

    def __init__(self) -> None:
        self.proxy: Any = object.__new__(Proxy)
        object.__setattr__(self.proxy, "target", self)

    def attribute(self, name: str) -> Any:
        raise Unrecognised(f"it reads {name} of {self.label}")

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`name` is that of a special method, less its underscores."""
        raise Unrecognised(f"it sets {args[0]}" if name == "setattr" else f"it uses {self.label} through __{name}__")


class Proxy:
    """Use `target_of` on what may be one, since `isinstance` would ask it for its class."""

    __array_ufunc__ = None  # NumPy's numbers then leave an operator to it

    def __getattribute__(self, name: str) -> Any:
        return target_of(self).attribute(name)


def _passed_on(name: str) -> Any:
    return lambda self, /, *args, **kwargs: target_of(self).special(name, args, kwargs)


for _name in (
    *(prefix + name for name in ARITHMETIC for prefix in ("", "r", "i")),
    *COMPARISONS,
    *("neg", "bool", "index", "float", "hash", "repr", "str", "format", "call", "enter", "exit"),
    *("len", "iter", "contains", "getitem", "setitem", "delitem", "setattr", "delattr"),
):
    setattr(Proxy, f"__{_name}__", _passed_on(_name))


def target_of(value: Any) -> Any:
    return object.__getattribute__(value, "target") if type(value) is Proxy else None


def value_of(value: Any) -> Any:
    """The real thing. Whatever is computed from it has to be guarded."""
    if is_plain(value):
        return value
    if type(value) is tuple:
        return tuple(map(value_of, value))
    if not hasattr(target := target_of(value), "value"):
        raise Unrecognised(f"it inspects {target.label if target else f'a {type(value).__name__}'}")
    return target.value
