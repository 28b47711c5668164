"""Adaptive average pooling from n elements to m: window `o` runs from `floor(o n / m)` to `ceil((o + 1) n / m)`.

The windows that hold an input follow from the same formula, with n and m swapped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.addressing import cdiv
from ..core.dtypes import compute_type, divide
from ..core.language import jit, tl
from ..core.plan import Number, Plan, Tensor, cached, kind_of, real, require
from ..core.registry import register
from ..core.strides import suggested_strides
from ..engines.window import AVERAGE, WEIGHTED_SUM, Window, gather_windows, require_floats
from .sliding import EXAMPLE


class _Ratio(NamedTuple):
    size: Number
    pooled: Number
    one: Number
    """In the dtype of the weights."""


@jit
def _span(position: tl.tensor, n: tl.tensor, m: tl.tensor) -> tl.tuple:
    first = position * n // m
    return first, ((position + 1) * n + m - 1) // m - first


@jit
def _member(position: tl.tensor, j: tl.tensor, ratio: tl.tuple) -> tl.tuple:
    first, count = _span(position, ratio.size, ratio.pooled)
    return first, j, count, count.to(ratio.one.dtype)


@jit
def _holder(position: tl.tensor, j: tl.tensor, ratio: tl.tuple) -> tl.tuple:
    first, count = _span(position, ratio.pooled, ratio.size)
    members = _span(tl.minimum(first + j, ratio.pooled - 1), ratio.size, ratio.pooled)[1]
    return first, j, count, divide(ratio.one, members)


@cached
def _window(size: int, pooled: int, dtype: torch.dtype, backward: bool) -> Window | None:
    if size == pooled:
        return None
    kind = kind_of("i32" if (size + 1) * (pooled + 1) < 2**31 else "i64", 1)
    ratio = _Ratio(Number(size, kind), Number(pooled, kind), real(1, compute_type(dtype)))
    n, m = (pooled, size) if backward else (size, pooled)
    return Window(_holder if backward else _member, ratio, cdiv(n + m - math.gcd(n, m), m))


_NAMES = "adaptive_avg_pool2d", "adaptive_avg_pool1d"


@register("_adaptive_avg_pool2d", *_NAMES, covers="PyTorch turns an output of 1x1 into `mean`", example=EXAMPLE)
def adaptive_avg_pool(plan: Plan, x: Tensor, pooled: Sequence[int]) -> Tensor:
    require_floats(plan, x.dtype)
    require(len(x.shape) in (3, 4) and len(pooled) == 2 and min(pooled) > 0)
    shape = (*x.shape[:-2], *pooled)
    out = plan.allocate(x.dtype, shape, suggested_strides(x, shape))
    gather_windows(plan, AVERAGE, [out], [x], [_window(x.shape[dim], shape[dim], x.dtype, False) for dim in (-2, -1)])
    return out


@register("_adaptive_avg_pool2d_backward", *_NAMES, backward=True, example=EXAMPLE)
def adaptive_avg_pool_backward(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    require_floats(plan, x.dtype)
    require(len(x.shape) in (3, 4) and grad.shape[:-2] == x.shape[:-2] and grad.dtype == x.dtype)
    # CUDA's kernel keeps contiguous strides wherever they are channels_last as well.
    either = plan.device.type != "cpu" and (x.shape[1] == 1 or x.shape[-2:] == (1, 1))
    out = plan.allocate(x.dtype, x.shape, None if either else suggested_strides(x, x.shape))
    windows = [_window(x.shape[dim], grad.shape[dim], x.dtype, True) for dim in (-2, -1)]
    gather_windows(plan, WEIGHTED_SUM, [out], [grad], windows)
    return out
