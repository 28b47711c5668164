"""Nearest resizing: output `o` is input `floor(o * scale)`, or `floor((o + 0.5) * scale)` in the exact mode.

An input's gradient is the sum over the outputs that took it. The coordinates are float32 for every dtype. CUDA's
kernels find those outputs with the inverse scale, which for a few sizes rounds otherwise, and there we do the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, cached
from ..engines.window import TAKE, WEIGHTED_SUM, Window, gather_windows
from .arguments import Resizing, allocate_gradient, allocate_resized, register_resizing, resizings
from .coordinates import coordinate, mapping_of, most_outputs_near, outputs_near, rounded, scale_of


@jit
def _nearest(position: tl.tensor, j: tl.tensor, mapping: tl.tuple) -> tl.tuple:
    return tl.minimum(coordinate(position, mapping).to(position.dtype), mapping.size - 1), 0, 1, 1


@jit
def _taker(position: tl.tensor, j: tl.tensor, mapping: tl.tuple) -> tl.tuple:
    first, count = outputs_near(position, 0, mapping)
    return first, j, count, 1


@jit
def _taker_on_cuda(position: tl.tensor, j: tl.tensor, inverse: tl.tuple) -> tl.tuple:
    first = tl.minimum(tl.ceil(coordinate(position, inverse)).to(position.dtype), inverse.resized)
    stop = tl.minimum(tl.ceil(coordinate(position + 1, inverse)).to(position.dtype), inverse.resized)
    return first, j, stop - first, 1


@cached
def _window(resizing: Resizing, exact: bool, backward: bool, on_cuda: bool = False) -> Window | None:
    size, resized, factor = resizing
    if size == resized:
        return None
    if backward and on_cuda:
        scale = rounded(factor or resized / size, torch.float32)
        inverse, is_whole = mapping_of(size, resized, scale, 0, exact / 2, torch.float32), scale * size == resized
        if is_whole and scale.is_integer() and resized < 2**22:
            return Window(_taker_on_cuda, inverse, int(scale), full=True)
        return Window(_taker_on_cuda, inverse, math.ceil(scale + resized * 2.0**-22), costly=True)
    mapping = mapping_of(size, resized, scale_of(*resizing, torch.float32), exact / 2, 0, torch.float32)
    if not backward:
        return Window(_nearest, mapping, 1, full=True)
    taps = most_outputs_near(mapping, 0)
    return Window(_taker, mapping, taps, full=taps * size == resized, costly=mapping.rounds)


def nearest(plan: Plan, x: Tensor, sizes: Sequence[int], *factors: float | None, exact: bool) -> Tensor:
    windows = [_window(dim, exact, False) for dim in resizings(x.shape, sizes, factors)]
    out = allocate_resized(plan, x, sizes)
    gather_windows(plan, TAKE, [out], [x], windows)
    return out


def nearest_backward(
    plan: Plan, grad: Tensor, sizes: Sequence[int], shape: Sequence[int], *factors: float | None, exact: bool
) -> Tensor:
    windows = [_window(dim, exact, True, plan.device.type == "cuda") for dim in resizings(shape, sizes, factors)]
    out = allocate_gradient(plan, grad, sizes, shape, contiguous=len(sizes) == 3)
    gather_windows(plan, WEIGHTED_SUM, [out], [grad], windows)
    return out


for _rank in (1, 2, 3):
    for _exact, _stem in enumerate(("upsample_nearest", "_upsample_nearest_exact")):
        register_resizing(
            f"{_stem}{_rank}d",
            _rank,
            functools.partial(nearest, exact=bool(_exact)),
            functools.partial(nearest_backward, exact=bool(_exact)),
            "upsample_nearest",
            covers="`nearest` and `nearest-exact`, in 1-D to 3-D" if (_rank, _exact) == (1, 0) else "",
        )
