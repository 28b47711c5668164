"""Constant, reflection and replication padding, on the window engine. A negative pad crops.

Output `o` is input `o - before`. Outside the input that is a constant, its mirror image in the first or last element,
or that element itself. An input's gradient is the sum over the outputs that took it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.dtypes import compute_type, guard_fits, require_movable
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.plan import Decline, Number, Plan, Scalar, Tensor, cached, integer, require
from ..core.registry import register
from ..core.strides import copy_strides, suggested_strides
from ..engines.window import TAKE, WEIGHTED_SUM, Window, gather_windows, require_floats, with_rank
from .copy import as_moved, copy_elements

MAX_REPLICAS = 128
"""One thread sums the replicas of a corner. Past this many, PyTorch's atomics take less time."""


class _Padding(NamedTuple):
    size: Number
    padded: Number
    before: Number


@jit
def _shifted(position: tl.tensor, j: tl.tensor, pad: tl.tuple) -> tl.tuple:
    index = position - pad.before
    return index, 0, ((index >= 0) & (index < pad.size)).to(tl.int32), 1


@jit
def _reflected(position: tl.tensor, j: tl.tensor, pad: tl.tuple) -> tl.tuple:
    index = tl.abs(position - pad.before)
    return pad.size - 1 - tl.abs(pad.size - 1 - index), 0, 1, 1


@jit
def _clamped(position: tl.tensor, j: tl.tensor, pad: tl.tuple) -> tl.tuple:
    return tl.minimum(tl.maximum(position - pad.before, 0), pad.size - 1), 0, 1, 1


@jit
def _reflection(position: tl.tensor, j: tl.tensor, pad: tl.tuple) -> tl.tuple:
    """Those that exist of the element's own copy and its two mirror images."""
    own, left = pad.before + position, pad.before - position
    right = left + 2 * (pad.size - 1)
    has_own = ((own >= 0) & (own < pad.padded)).to(tl.int32)
    has_left = ((left >= 0) & (left < pad.padded) & (position > 0)).to(tl.int32)
    has_right = ((right >= 0) & (right < pad.padded) & (position < pad.size - 1)).to(tl.int32)
    index = tl.where(j < has_own, own, tl.where(j < has_own + has_left, left, right))
    return index, 0, has_own + has_left + has_right, 1


@jit
def _replica(position: tl.tensor, j: tl.tensor, pad: tl.tuple) -> tl.tuple:
    first = tl.where(position == 0, 0, tl.maximum(position + pad.before, 0))
    end = tl.where(position == pad.size - 1, pad.padded, tl.minimum(position + pad.before + 1, pad.padded))
    return first, j, end - first, 1


@cached
def _window(tap: Any, size: int, before: int, after: int) -> Window | None:
    if not before and not after:
        return None
    padded, taps = size + before + after, 1
    if tap is _reflection and max(before, after) > 0:
        taps = 3 if min(before, after) > 0 and before + after >= size - 1 else 2
    elif tap is _replica:
        taps = padded if size == 1 else min(padded, max(before, after, 0) + 1)
    pad = _Padding(integer(size), integer(padded), integer(before))
    return Window(tap, pad, taps, full=tap in (_reflected, _clamped), uneven=taps > 1)


def _pads(x: Tensor, padding: Sequence[int]) -> tuple[tuple[int, ...], list[tuple[int, int, int]]]:
    """The padded shape, and (size, before, after) for each of the last dimensions."""
    require(len(padding) % 2 == 0 and len(padding) <= 2 * len(x.shape))
    pads = [(x.shape[-1 - i // 2], padding[i], padding[i + 1]) for i in range(len(padding) - 2, -1, -2)]
    return (*x.shape[: len(x.shape) - len(pads)], *map(sum, pads)), pads


@register(
    "constant_pad_nd",
    "pad",
    "constant_pad",
    covers="Constant padding in one launch. Reflection and replication in 1-D to 3-D",
    example=Example(lambda x: dict(pad=[1, 1]), IMAGES),
)
def constant_pad(plan: Plan, x: Tensor | Scalar, padding: Sequence[int], value: Scalar) -> Tensor:
    require(isinstance(x, Tensor))
    assert isinstance(x, Tensor)
    require_movable(plan, x.dtype, value.dtype)
    shape, pads = _pads(x, padding)
    require(all([size + min(before, 0) + min(after, 0) >= 0 for size, before, after in pads]))
    if 0 in shape:
        raise Decline("empty tensor")
    if max(padding, default=0) <= 0:
        for dim, (_, before, _) in enumerate(pads, len(shape) - len(pads)):
            x = x.narrow(dim, -before, shape[dim])
        out = plan.allocate(x.dtype, shape, copy_strides(x))
        copy_elements(plan, out, x)
        return out
    guard_fits(plan, value, x.dtype)
    if x.dtype.is_floating_point:
        fill = value.passed_as(compute_type(x.dtype))
    elif value.dtype.is_floating_point:
        fill = value.passed_as(torch.float64)
    else:
        guard_fits(plan, value, torch.int64)
        fill = value.passed_as(torch.int64)
    out = plan.allocate(x.dtype, shape, suggested_strides(x, shape))
    gather_windows(plan, TAKE, [out], [x], [_window(_shifted, *pad) for pad in pads], fill)
    return out


def _edge_pads(
    x: Tensor, padding: Sequence[int], rank: int, reflect: bool
) -> tuple[tuple[int, ...], list[tuple[int, int, int]]]:
    require(len(padding) == 2 * rank and len(x.shape) - rank in (1, 2))
    shape, pads = _pads(x, padding)
    require(min(shape) > 0 and not (reflect and any([max(before, after) >= size for size, before, after in pads])))
    return shape, pads


def _allocate(plan: Plan, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Only PyTorch's CPU kernels keep channels_last."""
    return plan.allocate(x.dtype, shape, suggested_strides(x, shape) if plan.device.type == "cpu" else None)


def edge_pad(plan: Plan, x: Tensor, padding: Sequence[int], *, rank: int, reflect: bool) -> Tensor:
    require_movable(plan, x.dtype)
    require(x.dtype != torch.bool)
    shape, pads = _edge_pads(x, padding, rank, reflect)
    out = _allocate(plan, x, shape)
    target, source = as_moved(out, x)
    gather_windows(plan, TAKE, [target], [source], [_window(_reflected if reflect else _clamped, *pad) for pad in pads])
    return out


def edge_pad_backward(
    plan: Plan, grad: Tensor, x: Tensor, padding: Sequence[int], *, rank: int, reflect: bool
) -> Tensor:
    require_floats(plan, x.dtype)
    shape, pads = _edge_pads(x, padding, rank, reflect)
    require(grad.shape == shape and grad.dtype == x.dtype)
    windows = [_window(_reflection if reflect else _replica, *pad) for pad in pads]
    if math.prod([window.taps for window in windows if window]) > MAX_REPLICAS:
        raise Decline("native is faster")
    out = _allocate(plan, x, x.shape)
    gather_windows(plan, WEIGHTED_SUM, [out], [grad], windows)
    return out


def _by_one(rank: int, main: MainInput) -> Arguments:
    x = with_rank(main, rank + 2)
    grad = x.like((*x.shape[:2], *[size + 2 for size in x.shape[2:]]))
    return dict(self=x.like(), grad_output=grad, padding=[1] * 2 * rank)


for _rank, _shape in enumerate([(32, 64, 1024), IMAGES, (8, 32, 16, 16, 16)], 1):
    for _name in ("reflection_pad", "replication_pad"):
        _options: dict[str, Any] = dict(rank=_rank, reflect=_name == "reflection_pad")
        _example = Example(functools.partial(_by_one, _rank), _shape)
        register(f"{_name}{_rank}d", "pad", _name, example=_example)(functools.partial(edge_pad, **_options))
        register(f"{_name}{_rank}d_backward", "pad", _name, backward=True, example=_example)(
            functools.partial(edge_pad_backward, **_options)
        )
