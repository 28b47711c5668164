"""Average pooling: a window's sum over its divisor, which is a product of one factor for each dimension.

An input's gradient is the sum of `grad / divisor` over the windows that hold it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.addressing import cdiv
from ..core.dtypes import compute_type, divide
from ..core.language import jit, tl
from ..core.plan import Number, Plan, Tensor, cached, integer, real, require
from ..core.registry import register
from ..core.strides import suggested_strides
from ..engines.reduction import reduce_dims
from ..engines.window import AVERAGE, WEIGHTED_SUM, Window, gather_windows
from .sliding import EXAMPLE, Slide, slides, windows_over


class _Divisor(NamedTuple):
    varies: bool
    """It is the number of a window's elements that lie no further than `margin` outside the input."""
    margin: Number
    constant: Number
    """If it does not vary: itself for the forward, and its reciprocal for the backward."""


@jit
def _counted(start: tl.tensor, slide: tl.tuple, divisor: tl.tuple) -> tl.tensor:
    count = tl.minimum(start + slide.reach, slide.size + divisor.margin) - tl.maximum(start, -divisor.margin)
    return tl.maximum(count, 1).to(divisor.constant.dtype)


@jit
def _member(position: tl.tensor, j: tl.tensor, parameters: tl.tuple) -> tl.tuple:
    start = position * parameters[0].stride - parameters[0].padding
    first = tl.maximum(start, 0)
    weight = _counted(start, parameters[0], parameters[1]) if parameters[1].varies else parameters[1].constant
    return first, j, tl.minimum(start + parameters[0].reach, parameters[0].size) - first, weight


@jit
def _holder(position: tl.tensor, j: tl.tensor, parameters: tl.tuple) -> tl.tuple:
    first, count = windows_over(position, position, parameters[0])
    weight = parameters[1].constant
    if parameters[1].varies:
        counted = _counted((first + j) * parameters[0].stride - parameters[0].padding, parameters[0], parameters[1])
        weight = divide(tl.full((), 1, counted.dtype), counted)
    return first, j, count, weight


@cached
def _window(slide: Slide, include_padding: bool, override: int | None, dtype: torch.dtype, backward: bool) -> Window:
    margin = slide.padding if include_padding else 0
    constant = override or slide.reach
    number = real(1 / constant if backward else constant, compute_type(dtype))
    parameters = slide.as_argument(), _Divisor(not override and slide.overhang > margin, integer(margin), number)
    if backward:
        return Window(_holder, parameters, min(cdiv(slide.reach, slide.stride), slide.pooled), full=slide.tiles)
    return Window(_member, parameters, slide.reach, full=not slide.overhang)


def _windows(
    rows: Slide, columns: Slide, include_padding: bool, override: int | None, dtype: torch.dtype, backward: bool
) -> list[Window]:
    require(override is None or 0 < abs(override) < 2**31)
    return [
        _window(rows, include_padding, override, dtype, backward),
        _window(columns, include_padding, override and 1, dtype, backward),
    ]


_NAMES = "avg_pool2d", "avg_pool1d"


@register("avg_pool2d", *_NAMES, covers="Any padding, divisor and `ceil_mode`", example=EXAMPLE)
def avg_pool(
    plan: Plan,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    include_padding: bool,
    divisor: int | None,
) -> Tensor:
    shape, rows, columns = slides(plan, x, kernel, stride, padding, (1,), ceil_mode)
    out = plan.allocate(x.dtype, shape, suggested_strides(x, shape))
    if divisor is None and all([slide.reach == slide.size and not slide.padding for slide in (rows, columns)]):
        # The window engine would leave each whole image to a single thread.
        return reduce_dims(plan, x, (-2, -1), True, x.dtype, mean=True, out=out)
    gather_windows(plan, AVERAGE, [out], [x], _windows(rows, columns, include_padding, divisor, x.dtype, False))
    return out


@register("avg_pool2d_backward", *_NAMES, backward=True, example=EXAMPLE)
def avg_pool_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    include_padding: bool,
    divisor: int | None,
) -> Tensor:
    shape, rows, columns = slides(plan, x, kernel, stride, padding, (1,), ceil_mode)
    require(grad.shape == shape and grad.dtype == x.dtype)
    out = plan.allocate(x.dtype, x.shape, suggested_strides(x, x.shape))
    gather_windows(plan, WEIGHTED_SUM, [out], [grad], _windows(rows, columns, include_padding, divisor, x.dtype, True))
    return out
