"""From the arguments of a real call to its plan."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._compat.torch_api import has_names, overload_of, schema_of, takes_numbers_as_tensors, view_flags_reader
from ..ops.core.plan import VECTOR_BYTES, Decline, Device, Plan, Scalar, Tensor, Unsupported, number_dtype
from ..ops.core.registry import Op
from .backend import describe_device
from .extending.contract import Contract
from .extending.plans import UserPlan

MAX_PLANS = 4096
"""Cached for each op. A full cache starts afresh, since planning again is cheap and compiled kernels are kept."""
MAX_GRAPH_PLANS = 1024
"""For each piece of a compiled graph."""


class Role(enum.IntEnum):
    """What an argument contributes to the key of a plan."""

    TENSOR = 0
    """Its metadata. It may also be None, or a Python number standing in for a tensor."""
    LIST = 1
    """That of each item, which is a tensor, None or a number."""
    SCALAR = 2
    """Its type alone: the value is read at each call."""
    CONSTANT = 3
    """Its value."""


_LAZY = "lazily negated, conjugated or zero tensor"
_LIST, _CONSTANT = Role.LIST, Role.CONSTANT
_ROLES = {"Tensor": Role.TENSOR, "number": Role.SCALAR, "float": Role.SCALAR}
_ROLES |= dict.fromkeys(["List[Tensor]", "List[Optional[Tensor]]", "List[number]"], Role.LIST)


class Input(NamedTuple):
    """Where a slot's value lies among the op's arguments."""

    position: int
    item: int | None
    """Its index, if the argument is a list."""
    value: Any


class Signature:
    """An op's schema, as far as keys and planners need it."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.overload = overload_of(op.namespace, op.overload)
        self.contract = Contract(op.overload, self.overload) if op.registered_by else None
        self.view_flags = view_flags_reader(self.overload)
        arguments = schema_of(self.overload).arguments
        self.positions = {argument.name: position for position, argument in enumerate(arguments)}
        self.defaults = [argument.default_value for argument in arguments]
        self._keywords = [argument.name for argument in arguments if argument.kwarg_only]
        self._may_be_empty = [argument.name in op.may_be_empty for argument in arguments]
        self.roles = [
            Role.CONSTANT if argument.name in op.keyed else _ROLES.get(_unwrapped(str(argument.type)), Role.CONSTANT)
            for argument in arguments
        ]

    def complete(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument in schema order. The dispatcher leaves out those that have their default."""
        values = [*args, *self.defaults[len(args) :]]
        for name, value in kwargs.items():
            values[self.positions[name]] = value
        return values

    def spread(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The reverse of `complete`."""
        count = len(values) - len(self._keywords)
        return values[:count], dict(zip(self._keywords, values[count:], strict=True))

    def callable_with(self, values: Sequence[Any]) -> Any:
        """The overload, or its packet if a number stands for a tensor: few overloads take that from Python."""
        pairs = zip(self.roles, values, strict=True)
        has_number = any([role is Role.TENSOR and isinstance(value, int | float | complex) for role, value in pairs])
        takes_it = not has_number or takes_numbers_as_tensors(self.overload)
        return self.overload if takes_it else self.overload.overloadpacket

    def inputs(self, values: Sequence[Any]) -> list[Input]:
        """The tensors and run-time scalars of a call. A plan's slots number them in this order."""
        inputs = []
        for position, (role, value) in enumerate(zip(self.roles, values, strict=True)):
            if role is Role.LIST:
                inputs += [Input(position, index, item) for index, item in enumerate(value or ()) if item is not None]
            elif role is not Role.CONSTANT and value is not None:
                inputs.append(Input(position, None, value))
        return inputs

    def plan(self, values: Sequence[Any], device: Device, place: torch.device) -> Plan:
        """Plan the call for `device`, on which tensors at `place` are taken to lie. Raises `Decline`."""
        sources: list[Tensor | Scalar] = []
        arguments: list[Any] = []
        for role, value, may_be_empty in zip(self.roles, values, self._may_be_empty, strict=True):
            if role is _CONSTANT or value is None:
                arguments.append(tuple(value) if isinstance(value, list) else value)
            elif role is _LIST:
                items: list[Any] = [None] * len(value)
                arguments.append(items)
                for index, item in enumerate(value):
                    if item is not None:
                        items[index] = self._describe(item, len(sources), place, may_be_empty)
                        sources.append(items[index])
            else:
                arguments.append(self._describe(value, len(sources), place, may_be_empty))
                sources.append(arguments[-1])
        plan = UserPlan(device, len(sources), self.contract) if self.contract else Plan(device, len(sources))
        plan.sources = sources
        if type(plan) is UserPlan:
            return plan.fill(self.op.planner, arguments, values)
        results = self.op.planner(plan, *arguments)
        plan.results = results if isinstance(results, tuple) else () if results is None else (results,)
        return plan

    def plan_call(self, values: Sequence[Any], device_type: str) -> tuple[Plan, torch.device]:
        """Plan the call for the device that it runs on, which is returned too."""
        for tensor in tensors_in(values):
            if (place := tensor.device).type == device_type:
                return self.plan(values, describe_device(place), place), place
        raise Decline("no tensor on the device")

    def require_plain(self, values: Sequence[Any]) -> None:
        """Raises `Decline` unless each tensor's memory holds its values."""
        for tensor in tensors_in(values):
            self._require_plain(tensor)

    def _require_plain(self, tensor: torch.Tensor) -> None:
        if not has_memory(tensor) and not tensor.is_meta and tensor.numel():
            raise Decline(_LAZY)
        if self.view_flags and self.view_flags(tensor):
            raise Unsupported("named tensor") if has_names and has_names(tensor) else Decline(_LAZY)

    def _describe(self, value: Any, slot: int, place: torch.device, may_be_empty: bool) -> Tensor | Scalar:
        if not isinstance(value, torch.Tensor):
            return Scalar(slot, number_dtype(value), wrapped=True)
        shape, address = value.shape, value.data_ptr()
        if 0 in shape and not may_be_empty:
            raise Decline("empty tensor")
        self._require_plain(value)
        if value.device == place:
            return Tensor(slot, value.dtype, shape, value.stride(), address % VECTOR_BYTES == 0)
        if shape or not value.is_cpu:
            raise Decline("tensors on different devices")
        return Scalar(slot, value.dtype, wrapped=False)


def has_memory(tensor: torch.Tensor) -> bool:
    """A zero tensor has its offset for an address, and so has one whose storage was freed, as FSDP does."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, torch.Tensor):
                yield item


def _unwrapped(name: str) -> str:
    return name.removeprefix("Optional[").removesuffix("]") if name.startswith("Optional[") else name
