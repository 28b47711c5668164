"""A plan in the form that `Plan` in csrc/plan.h reads."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch

from .._compat.torch_api import bound_arguments, schema_of
from ..ops.core.plan import Call, Number, Plan, Scalar, Tensor
from ..ops.core.variant import Argument
from .cuda_driver import CudaDriver
from .schedule import Schedule, slots_in

# `Source` in csrc/plan.h.
_NUMBER, _POINTER = 0, 1
_SCALAR = {"i64": 2, "fp32": 3, "fp64": 4}
# `Value::Form` in csrc/values.h.
_CONSTANT, _WHOLE, _VIEW, _INPUT_SCALAR, _LIST = range(5)


def pack(scheduled: Schedule, place: torch.device, driver: CudaDriver) -> tuple[Any, ...]:
    (plan, steps, untouched), index = scheduled, -1 if place.index is None else place.index
    # Memory that only kernels see needs no tensor around it.
    tensors = slots_in(plan.results)
    packed: list[tuple[Any, ...]] = []
    for action, variant, arguments, allocated, freed in steps:
        if type(action) is Call:
            tensors |= slots_in(arguments)
            packed.append((allocated, freed, None, _call(plan, action)))
        else:
            launch = *driver.function(variant, index), action.grid, _words(arguments)  # type: ignore[union-attr]
            packed.append((allocated, freed, launch, None))
    buffers = [
        (buffer.shape, buffer.strides, buffer.dtype, 0 if buffer.slot in tensors else _bytes(buffer))
        for buffer in plan.buffers
    ]
    results = [_value(plan, result) for result in plan.results]
    guards = plan.written, plan.ranges, plan.apart, plan.atomics, plan.needs_spare_memory
    return index, driver.context(index), buffers, packed, untouched, results, *guards


def _bytes(buffer: Tensor) -> int:
    return buffer.span * buffer.dtype.itemsize if buffer.numel else 0


def _words(arguments: Sequence[Argument]) -> list[int]:
    words: list[Any] = []
    for argument in arguments:
        if type(argument) is Tensor:
            words += _POINTER, argument.slot, argument.byte_offset
        elif type(argument) is Number:
            value = argument.value
            words += _NUMBER, 0, value if type(value) is int else _bits(value, argument.kind.type)
        else:
            words += _SCALAR[argument.kind.type], argument.slot, 0  # type: ignore[union-attr]
    return words


def _bits(value: float, type_name: str) -> int:
    return struct.unpack("<q", struct.pack("<d" if type_name == "fp64" else "<f4x", value))[0]


def _call(plan: Plan, call: Call) -> tuple[Any, ...]:
    schema = schema_of(call.overload)
    values = [_value(plan, value) for value in bound_arguments(call.overload, call.arguments, call.keywords)]
    return schema.name, schema.overload_name, values, [result.slot if result else -1 for result in call.results]


def _value(plan: Plan, value: Any) -> tuple[Any, ...]:
    if type(value) is Tensor:
        if plan.is_whole(value):
            return _WHOLE, value.slot
        return _VIEW, value.slot, value.shape, value.strides, value.dtype, value.byte_offset
    if type(value) is Scalar:
        return _INPUT_SCALAR, value.slot
    if isinstance(value, list | tuple) and not (value and all(type(item) is int for item in value)):
        return _LIST, [_value(plan, item) for item in value]
    return _CONSTANT, value
