"""Running a plan from Python: check its guards, allocate its buffers and launch its kernels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._private import triton_api
from .._private.torch_api import allocator_for
from ..ops.plan import Number, Plan, ScalarArgument, Tensor
from .variant import Variant, split

OUT_OF_RANGE = "scalar out of range"
OVERLAP = "output overlaps an input"


class Replay:
    """A plan made ready for one device.

    Each call lays its *words* out in one list: the inputs' addresses and values, the buffers' addresses, the plan's
    numbers, and last whatever is derived from those. A launch picks its arguments from that list.
    """

    def __init__(self, plan: Plan, place: torch.device) -> None:
        self.largest_buffer = max([buffer.numel for buffer in plan.buffers], default=0)
        self._ranges, self._apart = plan.ranges, plan.apart
        self._buffers = [(tuple(buffer.shape), tuple(buffer.strides), buffer.dtype) for buffer in plan.buffers]
        self._results = [None if result is None else result.slot for result in plan.results]
        self._allocate = allocator_for(place)
        self._index = place.index
        self._may_switch = place.type != "cpu" and torch.accelerator.device_count() > 1
        self._numbers: list[float] = []
        self._derived: list[tuple[int, int, Callable[[Any], Any]]] = []
        self._launches = []
        for launch in plan.launches:
            variant, arguments = split(launch)
            positions = [self._position(argument, plan.inputs + len(plan.buffers)) for argument in arguments]
            pick = operator.itemgetter(*positions) if len(positions) > 1 else lambda words, p=positions: [words[p[0]]]
            self._launches.append((_launcher(variant, place), launch.grid, pick))

    def _position(self, argument: Tensor | ScalarArgument | Number, base: int) -> int:
        if isinstance(argument, Tensor) and not argument.byte_offset:
            return argument.slot
        position = base + len(self._numbers)
        self._numbers.append(argument.value if isinstance(argument, Number) else 0)
        if isinstance(argument, Tensor):
            self._derived.append((position, argument.slot, argument.byte_offset.__add__))
        elif isinstance(argument, ScalarArgument):
            self._derived.append((position, argument.slot, int if argument.kind.type == "i64" else float))
        return position

    def objection(self, words: list[Any]) -> str | None:
        """Why this call must go to PyTorch after all, if it must."""
        for slot, low, high in self._ranges:
            if not low <= words[slot] <= high and math.isfinite(words[slot]):
                return OUT_OF_RANGE
        for written, other, low, high, may_coincide, period, gap_low, gap_high in self._apart:
            distance = words[other] - words[written]
            if low < distance < high and not (gap_low <= distance % period <= gap_high if distance else may_coincide):
                return OVERLAP
        return None

    def run(self, inputs: list[Any], words: list[Any]) -> Any:
        """Extends both lists."""
        if self._may_switch and torch.accelerator.current_device_index() != self._index:
            with torch.accelerator.device_index(self._index):
                return self.run(inputs, words)
        allocate = self._allocate
        for shape, strides, dtype in self._buffers:
            buffer = allocate(shape, strides, dtype)
            inputs.append(buffer)
            words.append(buffer.data_ptr())
        words += self._numbers
        for position, slot, derive in self._derived:
            words[position] = derive(words[slot])
        for launch, grid, pick in self._launches:
            launch(grid, pick(words))
        results = [None if slot is None else inputs[slot] for slot in self._results]
        return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def _launcher(variant: Variant, place: torch.device) -> Callable[[tuple[int, int, int], Sequence[Any]], None]:
    if place.type == "cpu":
        from .._private.triton_interpreter import interpret

        return functools.partial(interpret, variant)
    return triton_api.DeviceKernel(variant, place.index).launch
