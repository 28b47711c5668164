"""Running a plan from Python: check its guards, allocate its buffers, launch its kernels and call its ops.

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

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat import triton_api
from .._compat.torch_api import allocator_for, as_written, is_deterministic
from .._runtime.refusal import DETERMINISTIC, OUT_OF_RANGE, OVERLAP
from .._runtime.signature import Input
from ..ops.core.plan import AS_IT_COMES, VECTOR_BYTES, Call, Number, Scalar, Tensor
from ..ops.core.variant import Argument, Variant
from . import cuda_driver
from .schedule import Schedule

Replay = Callable[..., Any]
"""Takes the op's arguments in schema order. Returns its results, or a str: the reason that a guard failed."""


def build_replay(scheduled: Schedule, place: torch.device, inputs: Sequence[Input], defaults: Sequence[Any]) -> Replay:
    plan, steps, untouched = scheduled
    constants: list[Any] = []

    def names(*values: Any) -> str:
        constants.extend(values)
        return ", ".join([f"c{index}" for index in range(len(constants) - len(values), len(constants))])

    parameters = ", ".join([f"a{position}={names(default)}" for position, default in enumerate(defaults)])
    objects, lines = [], []
    for slot, (position, item, value) in enumerate(inputs):
        objects.append(f"a{position}" if item is None else f"a{position}[{item}]")
        is_pointer = type(plan.sources[slot]) is Tensor
        read = ".data_ptr()" if is_pointer else ".item()" if isinstance(value, torch.Tensor) else ""
        lines.append(f"p{slot} = {objects[slot]}{read}")
    if plan.atomics:
        lines.append("if is_deterministic(): return DETERMINISTIC")
    for slot, low, high, finite in plan.ranges:
        outside = f"not {names(low)} <= p{slot} <= {names(high)}"
        lines.append(f"if {outside}{'' if finite else f' and isfinite(p{slot})'}: return OUT_OF_RANGE")
    for guard in plan.apart:
        near = f"{names(guard.low)} < (distance := p{guard.other} - p{guard.written}) < {names(guard.high)}"
        interleaved = f"{names(guard.gap_low)} <= distance % {names(guard.period)} <= {names(guard.gap_high)}"
        lines.append(f"if {near} and not ({interleaved} if distance else {guard.may_coincide}): return OVERLAP")
    objects += [f"b{buffer.slot}" for buffer in plan.buffers]

    def text(value: Any) -> str:
        if isinstance(value, Tensor) and not plan.is_whole(value):
            return f"view({objects[value.slot]}, {names(value.dtype, value.shape, value.strides, value.byte_offset)})"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return objects[value.slot] if isinstance(value, Tensor | Scalar) else names(value)

    def allocate(slots: list[int]) -> None:
        for slot in slots:
            buffer = plan.buffers[slot - plan.inputs]
            lines.append(f"b{slot} = allocate({names(buffer.shape, buffer.strides, buffer.dtype)})")
            lines.append(f"p{slot} = b{slot}.data_ptr()")

    opaque = {buffer.slot for buffer in plan.buffers if buffer.shape == AS_IT_COMES[1]}
    for action, variant, arguments, allocated, freed in steps:
        allocate(allocated)
        if isinstance(action, Call):
            words = [*map(text, action.arguments), *[f"{key}={text(item)}" for key, item in action.keywords.items()]]
            op, kept = names(action.overload), [result.slot for result in action.results if result]
            targets = ", ".join([objects[slot] for slot in kept])
            lines.append(f"[{targets}] = fit({op}, {op}({', '.join(words)}), {names(action.results)})")
            # An op may move its arguments, as it does a copy-on-write tensor.
            moved = [argument.slot for argument in arguments if isinstance(argument, Tensor)]
            lines += [f"p{slot} = {objects[slot]}.data_ptr()" for slot in (*moved, *kept) if slot not in opaque]
        else:
            kernel = _load(variant, place)
            words = [f"{names(kernel.stream)}({names(place.index)})", *map(names, kernel.prefix)]
            words += [_word(argument, names) for argument in arguments]
            lines.append(f"{names(kernel.launch)}({names(*action.grid)}, {', '.join(words)})")
        lines += [f"{objects[slot]} = None" for slot in freed]
    allocate(untouched)
    lines.append("return " + ", ".join(map(text, plan.results)))

    replay = _factory(parameters, "\n        ".join(lines), len(constants))(allocator_for(place), *constants)
    if plan.calls or "view(" in lines[-1]:
        replay = _as_written(replay, place.type)
    return replay if place.type == "cpu" or torch.accelerator.device_count() == 1 else _on_device(replay, place.index)


def _view(
    base: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], byte_offset: int
) -> torch.Tensor:
    offset = (int(base.storage_offset()) * base.itemsize + byte_offset) // dtype.itemsize
    if dtype != base.dtype:
        base = torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage())
    return base.as_strided(shape, strides, offset)


def _fit(overload: Any, returned: Any, promised: Sequence[Tensor | None]) -> list[torch.Tensor]:
    """The results of a call that the plan keeps, in the layouts that it was made for."""
    parts = returned if isinstance(returned, tuple) else (returned,)
    items = [item for part in parts for item in (part if isinstance(part, list) else (part,))]
    tensors = (item for item in items if item is None or isinstance(item, torch.Tensor))
    kept: list[Any] = []
    for layout in promised:
        tensor = next(tensors, None)
        if layout is None:
            continue
        if layout.shape == AS_IT_COMES[1]:
            kept.append(tensor)
            continue
        if tensor is None or (tensor.dtype, tensor.shape) != (layout.dtype, layout.shape):
            raise RuntimeError(f"xpu_extension: a result of {overload.name()} is not of the planned dtype and shape")
        dims = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
        if tensor.data_ptr() % VECTOR_BYTES or any(size > 1 and wanted != real for size, wanted, real in dims):
            tensor = allocator_for(tensor.device)(layout.shape, layout.strides, layout.dtype).copy_(tensor)
        elif tensor.stride() != layout.strides:
            tensor = _view(tensor, layout.dtype, layout.shape, layout.strides, 0)
        kept.append(tensor)
    return kept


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
    scope: dict[str, Any] = {"OUT_OF_RANGE": OUT_OF_RANGE, "OVERLAP": OVERLAP, "DETERMINISTIC": DETERMINISTIC}
    scope |= {"isfinite": math.isfinite, "is_deterministic": is_deterministic, "view": _view, "fit": _fit}
    exec(compile(source, "<xpu_extension plan>", "exec"), scope)
    return scope["factory"]


def _as_written(replay: Replay, device_type: str) -> Replay:
    def scoped(*args: Any) -> Any:
        with as_written(device_type):
            return replay(*args)

    return scoped


def _on_device(replay: Replay, index: int) -> Replay:
    def switched(*args: Any) -> Any:
        if torch.accelerator.current_device_index() == index:
            return replay(*args)
        with torch.accelerator.device_index(index):
            return replay(*args)

    return switched


@functools.cache
def _load(variant: Variant, place: torch.device) -> triton_api.Kernel:
    if place.type == "cpu":
        from .._compat.triton_interpreter import interpret

        return triton_api.Kernel(lambda x, y, z, _, *words: interpret(variant, (x, y, z), words), lambda _: None, ())
    if cuda_driver.nvidia_obstacle() is None:
        with contextlib.suppress(Exception):  # if the kernel is at fault, Triton's own launch says so
            launch = cuda_driver.direct_launch(cuda_driver.shared_driver(), variant, place.index)
            return triton_api.Kernel(launch, triton_api.stream_reader(), ())
    return triton_api.load_kernel(variant, place.index)
