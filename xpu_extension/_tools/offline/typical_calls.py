"""The arguments of a typical call of an op, as meta tensors: its example, and the rest from its schema."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat.torch_api import overload_of, schema_of
from ...ops.core.example import MainInput, NoTypicalCall, Shape
from ...ops.core.registry import Op

_PLAIN = {"int": 0, "float": 1e-5, "number": 2, "bool": False, "List[int]": [0], "List[number]": [2, 2]}


def typical_call(op: Op, shape: Shape | None, dtype: torch.dtype) -> list[Any]:
    """Every argument, in schema order."""
    x = MainInput(shape or op.example.shape, dtype)
    given = op.example.arguments(x)
    arguments = schema_of(overload_of(op.namespace, op.overload)).arguments
    return [given[argument.name] if argument.name in given else _from_schema(argument, x) for argument in arguments]


def _from_schema(argument: Any, x: MainInput) -> Any:
    kind = str(argument.type)
    optional = kind.startswith("Optional[")
    kind = kind.removeprefix("Optional[").removesuffix("]") if optional else kind
    if argument.name == "dim" and kind in ("int", "List[int]"):
        return -1 if kind == "int" else [-1]
    if argument.has_default_value():
        return argument.default_value
    if kind == "Tensor":
        return x.like(dtype=torch.bool if argument.name in ("condition", "mask") else None)
    if kind == "List[Tensor]":
        return [x.like(), x.like()]
    if kind == "List[Optional[Tensor]]":
        return [x.like(x.shape[:1], torch.int64)]
    if kind == "List[bool]" and argument.N:
        return [True] * argument.N
    if str(argument.real_type) == "ScalarType":
        return x.dtype
    if kind in _PLAIN or optional:
        return _PLAIN.get(kind)
    raise NoTypicalCall(f"no typical value is known for its argument {argument.name!r} of type {kind}")
