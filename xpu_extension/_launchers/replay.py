"""Running a plan from Python: check its guards, allocate its buffers and launch its kernels.

A loop over the plan would cost as much as the PyTorch op that it replaces, so the plan is written out as a function:

    def replay(a0, a1, a2=c0):
        p0 = a0.data_ptr()
        p1 = a1.data_ptr()
        if not c1 <= a2 <= c2 and isfinite(a2): return OUT_OF_RANGE
        b3 = allocate(c3, c4, c5)
        p3 = b3.data_ptr()
        c6(c7, c8, c9, stream(c10), c11, ..., p3, p0, p1, float(a2), c18)
        return b3

Sizes and kernels are the constants `c0, c1, ...`, so plans of one form share one compiled text.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat import triton_api
from .._compat.torch_api import allocator_for
from .._runtime.refusal import OUT_OF_RANGE, OVERLAP
from .._runtime.signature import Input
from ..ops.core.plan import Number, Plan, Tensor
from ..ops.core.variant import Argument, Variant, split

Replay = Callable[..., Any]
"""Takes the op's arguments in schema order. Returns its results, or a str: the reason that a guard failed."""


def build_replay(plan: Plan, place: torch.device, inputs: Sequence[Input], defaults: Sequence[Any]) -> Replay:
    constants: list[Any] = []

    def names(*values: Any) -> str:
        constants.extend(values)
        return ", ".join([f"c{index}" for index in range(len(constants) - len(values), len(constants))])

    parameters = ", ".join([f"a{position}={names(default)}" for position, default in enumerate(defaults)])
    objects, lines = [], []
    for slot, (position, item, value) in enumerate(inputs):
        objects.append(f"a{position}" if item is None else f"a{position}[{item}]")
        read = "" if not isinstance(value, torch.Tensor) else ".data_ptr()" if value.device == place else ".item()"
        lines.append(f"p{slot} = {objects[slot]}{read}")
    for slot, low, high, finite in plan.ranges:
        outside = f"not {names(low)} <= p{slot} <= {names(high)}"
        lines.append(f"if {outside}{'' if finite else f' and isfinite(p{slot})'}: return OUT_OF_RANGE")
    for guard in plan.apart:
        near = f"{names(guard.low)} < (distance := p{guard.other} - p{guard.written}) < {names(guard.high)}"
        interleaved = f"{names(guard.gap_low)} <= distance % {names(guard.period)} <= {names(guard.gap_high)}"
        lines.append(f"if {near} and not ({interleaved} if distance else {guard.may_coincide}): return OVERLAP")
    for buffer in plan.buffers:
        objects.append(f"b{buffer.slot}")
        lines.append(f"b{buffer.slot} = allocate({names(tuple(buffer.shape), tuple(buffer.strides), buffer.dtype)})")
        lines.append(f"p{buffer.slot} = b{buffer.slot}.data_ptr()")
    for launch in plan.launches:
        variant, arguments = split(launch)
        kernel = _load(variant, place)
        words = [f"{names(kernel.stream)}({names(place.index)})", *map(names, kernel.prefix)]
        words += [_word(argument, names) for argument in arguments]
        lines.append(f"{names(kernel.launch)}({names(*launch.grid)}, {', '.join(words)})")
    lines.append("return " + ", ".join([objects[result.slot] if result else "None" for result in plan.results]))

    replay = _factory(parameters, "\n        ".join(lines), len(constants))(allocator_for(place), *constants)
    return replay if place.type == "cpu" or torch.accelerator.device_count() == 1 else _on_device(replay, place.index)


def _word(argument: Argument, names: Callable[..., str]) -> str:
    if isinstance(argument, Number):
        return names(argument.value)
    if isinstance(argument, Tensor):
        return f"p{argument.slot} + {names(argument.byte_offset)}" if argument.byte_offset else f"p{argument.slot}"
    return f"{'int' if argument.kind.type == 'i64' else 'float'}(p{argument.slot})"


@functools.lru_cache(maxsize=1024)
def _factory(parameters: str, body: str, constants: int) -> Callable[..., Replay]:
    names = ", ".join([f"c{index}" for index in range(constants)])
    source = f"def factory(allocate, {names}):\n    def replay({parameters}):\n        {body}\n    return replay"
    scope: dict[str, Any] = {"isfinite": math.isfinite, "OUT_OF_RANGE": OUT_OF_RANGE, "OVERLAP": OVERLAP}
    exec(compile(source, "<xpu_extension plan>", "exec"), scope)
    return scope["factory"]


def _on_device(replay: Replay, index: int) -> Replay:
    def switched(*args: Any) -> Any:
        if torch.accelerator.current_device_index() == index:
            return replay(*args)
        with torch.accelerator.device_index(index):
            return replay(*args)

    return switched


@functools.cache
def _load(variant: Variant, place: torch.device) -> triton_api.Kernel:
    if place.type != "cpu":
        return triton_api.load_kernel(variant, place.index)
    from .._compat.triton_interpreter import interpret

    return triton_api.Kernel(lambda x, y, z, _, *words: interpret(variant, (x, y, z), words), lambda _: None, ())
