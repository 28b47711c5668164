"""Ops that stay whole: on their own planner if they have one, and otherwise as a call of the dispatcher."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._compat.torch_api import spread_arguments
from ..._compat.torch_symbols import hint_of
from ...ops.core.plan import AS_IT_COMES, Decline, Device, Plan, Tensor, contiguous_strides
from ..access import in_order, strided
from ..ir import Bind, Buffer, Extern, Value, View, load
from ..program import Program
from .planners import builtin, run_planner, trial

aten = torch.ops.aten

CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
"""How many leading arguments are images or filters."""


def channels_last(shape: Sequence[int]) -> tuple[int, ...]:
    sample, *spatial, channel = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return sample, channel, *spatial


def runs_channels_last(node: Any, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """Tensor cores take images that way, so given any other, cuDNN transposes each one in and out."""
    is_image = len(shape) == 4 and dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_image and node.target in CONVOLUTIONS and not _pads_groups(node)


def _pads_groups(convolution: Any) -> bool:
    """Groups of a width that fills no tile, as RegNet's 24. cuDNN pads them, five times slower from channels_last."""
    count = CONVOLUTIONS[convolution.target]
    width, groups = hint_of(convolution.args[count - 1].meta["val"].shape[1], 1), convolution.args[count + 6]
    return groups != 1 and width % 32 > 0 and 32 % width > 0


def skips_pixels(convolution: Any) -> bool:
    """A strided 1x1 convolution. In channels_last, the CPU's backward pass of one can corrupt the heap (torch 2.13)."""
    count = CONVOLUTIONS[convolution.target]
    filters, stride = convolution.args[count - 1].meta["val"], convolution.args[count + 1]
    return all([size == 1 for size in filters.shape[2:]]) and any([step != 1 for step in stride])


def differs_from_its_fake(overload: Any, shape: Sequence[int]) -> bool:
    """Of a result after the first: attention's random state, and what a bag of embeddings keeps on its fast path."""
    is_random_state = torch.Tag.nondeterministic_seeded in overload.tags and len(shape) < 2
    return is_random_state or overload in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)


def value_in(buffer: Buffer) -> Value:
    return Value(load(buffer, in_order(1) if buffer.is_opaque else strided(buffer.shape, buffer.strides)), buffer.shape)


def each(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """The arguments of a call, with each one of that type changed."""
    if type(value) is kind:
        return change(value)
    return [each(kind, change, item) for item in value] if isinstance(value, list | tuple) else value


def _buffers(arguments: Sequence[Any]) -> list[Buffer]:
    found: list[Buffer] = []
    each(View, lambda view: found.append(view.buffer), arguments)
    return list(dict.fromkeys(found))


def planned(program: Program, device: Device, overload: Any, arguments: Sequence[Any]) -> list[Value | None] | None:
    """Our kernels take any layout, and their results have whichever the planner chooses. None if it declines."""
    slots = itertools.count()

    def described(view: View) -> Tensor:
        whole = Tensor(next(slots), view.buffer.dtype, view.buffer.shape, view.buffer.strides, view.buffer.aligned)
        return whole.view(view.shape, view.strides, view.offset)

    with contextlib.suppress(Decline):
        op, node = builtin(overload), program.node
        tensors = each(View, described, arguments)
        results = trial(op, device, tensors, inputs := next(slots))[1]
        if all(
            [one is None or (type(one) is Tensor and one.slot >= inputs and not one.byte_offset) for one in results]
        ):
            buffers = [
                one and Buffer(one.dtype, one.shape, one.strides, node, is_opaque=not one.numel) for one in results
            ]

            def emit(plan: Plan, bind: Bind) -> list[Tensor]:
                return [one for one in run_planner(op, plan, each(View, bind, arguments)) if one]

            assert node
            writes = [buffer for buffer in buffers if buffer]
            program.steps.append(Extern(node, emit, _buffers(arguments), writes, next(program.orders), op.overload))
            return [value_in(buffer) if buffer else None for buffer in buffers]
    return None


def _layout(buffer: Buffer) -> Any:
    return AS_IT_COMES if buffer.is_opaque else (buffer.dtype, buffer.shape, buffer.strides)


def call(
    program: Program,
    overload: Any,
    arguments: Sequence[Any],
    results: Sequence[Buffer | None],
    changed: Buffer | None = None,
) -> list[Value | None]:
    """`results` has a buffer for each tensor that the op returns, or None to drop it.

    An op that returns none of them may write to an argument, which is then `changed`.
    """
    reads, writes = _buffers(arguments), [buffer for buffer in results if buffer]
    for buffer in writes if overload.is_view and reads else ():  # autograd conjugates a number by a view
        buffer.storage = reads[0]

    def emit(plan: Plan, bind: Bind) -> list[Tensor]:
        positional, keywords = spread_arguments(overload, each(View, bind, arguments))
        layouts = [_layout(one) if one else None for one in results]
        return [one for one in plan.call(overload, *positional, results=layouts, **keywords) if one]

    assert program.node
    # A step that overwrites an input waits for its readers' results, so even a call without any has one.
    writes = writes or [changed or Buffer(torch.bool, (), ())]
    program.steps.append(Extern(program.node, emit, reads, writes, next(program.orders)))
    return [value_in(buffer) if buffer else None for buffer in results]
