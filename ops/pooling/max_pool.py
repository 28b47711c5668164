"""Max pooling with indices. Of equal maxima the first wins, and of NaNs the last.

An input's gradient is the sum over the windows that hold it and whose index names it. Indices are only compared, so a
bad one reaches no memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.addressing import cdiv
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, cached, real, require
from ..core.registry import register
from ..core.strides import channels_last_strides, suggested_strides
from ..engines.window import Combiner, Window, as_it_is, from_zero, gather_windows
from .sliding import EXAMPLE, Slide, slides, windows_over


@jit
def _member(position: tl.tensor, j: tl.tensor, slide: tl.tuple) -> tl.tuple:
    start = position * slide.stride - slide.padding
    first = start + (tl.maximum(-start, 0) + slide.dilation - 1) // slide.dilation * slide.dilation
    count = (tl.minimum(start + slide.reach, slide.size) - first + slide.dilation - 1) // slide.dilation
    return first, j * slide.dilation, count, 1


@jit
def _at_first_tap(zeros: tl.tensor, place: tl.tensor) -> tl.tuple:
    return zeros - float("inf"), tl.broadcast_to(place, zeros.shape)


@jit
def _at_origin(zeros: tl.tensor, place: tl.tensor) -> tl.tuple:
    return _at_first_tap(zeros, place * 0)


@jit
def _keep_larger(state: tl.tuple, values: tl.tuple, weight: tl.tensor, place: tl.tensor, own: tl.tensor) -> tl.tuple:
    value = values[0].to(state[0].dtype)
    wins = (value > state[0]) | (value != value)
    return tl.where(wins, value, state[0]), tl.where(wins, place, state[1])


@jit
def _holder(position: tl.tensor, j: tl.tensor, parameters: tl.tuple) -> tl.tuple:
    """The windows over any of a position's phases. Those that miss the position itself have weight 0."""
    low = position - position % parameters[1]
    first, count = windows_over(low, low + (parameters[1] - 1), parameters[0])
    within = position + parameters[0].padding - (first + j) * parameters[0].stride
    return first, j, count, (within >= 0) & (within < parameters[0].reach) if parameters[1] > 1 else 1


@jit
def _add_if_named(state: tl.tuple, values: tl.tuple, weight: tl.tensor, place: tl.tensor, own: tl.tensor) -> tl.tuple:
    named = values[1].to(own.dtype) == tl.where(weight != 0, own, -1)
    return (tl.where(named, state[0] + values[0].to(state[0].dtype), state[0]),)


_MAXIMUM = Combiner(_at_first_tap, _keep_larger, as_it_is)
_MAXIMUM_FROM_ORIGIN = Combiner(_at_origin, _keep_larger, as_it_is)
_ROUTED_SUM = Combiner(from_zero, _add_if_named, as_it_is, additive=True)

_NAMES = "max_pool2d", "max_pool1d"


@cached
def _members(slide: Slide) -> Window:
    return Window(_member, slide.as_argument(), cdiv(slide.reach, slide.dilation), full=not slide.overhang)


@cached
def _holders(slide: Slide, channels_last: bool) -> Window:
    # Along the fastest dimension, phases would interleave the stores of a warp.
    if channels_last and slide.stride == 2 and slide.reach <= 3:
        taps = (slide.padding + 1) // 2 - (slide.padding - slide.reach) // 2
        return Window(_holder, (slide.as_argument(), 2), taps, phases=2)
    return Window(_holder, (slide.as_argument(), 1), cdiv(slide.reach, slide.stride), full=slide.tiles)


@register("max_pool2d_with_indices", *_NAMES, covers="Any padding, dilation and `ceil_mode`", example=EXAMPLE)
def max_pool(
    plan: Plan,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    shape, rows, columns = slides(plan, x, kernel, stride, padding, dilation, ceil_mode)
    strides = suggested_strides(x, shape)
    outs = plan.allocate(x.dtype, shape, strides), plan.allocate(torch.int64, shape, strides)
    # CUDA's channels_last kernel gives index 0 to a window that holds nothing but -inf.
    combiner = _MAXIMUM_FROM_ORIGIN if plan.device.type == "cuda" and channels_last_strides(x) else _MAXIMUM
    gather_windows(plan, combiner, outs, [x], [_members(rows), _members(columns)], real(-math.inf, torch.float32))
    return outs


@register("max_pool2d_with_indices_backward", *_NAMES, backward=True, example=EXAMPLE)
def max_pool_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    shape, rows, columns = slides(plan, x, kernel, stride, padding, dilation, ceil_mode)
    require(grad.shape == indices.shape == shape and grad.dtype == x.dtype and indices.dtype == torch.int64)
    out = plan.allocate(x.dtype, x.shape, suggested_strides(x, x.shape))
    windows = [_holders(slide, out.strides[-1] > 1) for slide in (rows, columns)]
    gather_windows(plan, _ROUTED_SUM, [out], [grad, indices], windows)
    return out
