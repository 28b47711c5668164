"""Linear, bilinear and trilinear resizing: along each dimension, input `i` has the weight `1 - |c - i|`.

`c` is the output's coordinate, clamped to the input. An input's gradient sums the outputs within 1 of it, with the
same weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.dtypes import compute_type
from ..core.language import jit, tl
from ..core.plan import Decline, Plan, Tensor, cached
from ..engines.window import WEIGHTED_SUM, Window, gather_windows
from .arguments import Resizing, allocate_gradient, allocate_resized, register_resizing, resizings
from .coordinates import coordinate, mapping_of, most_outputs_near, outputs_near, rounded, scale_of

MAX_SERIAL_TAPS = 4096
"""A gradient with longer windows waits for its loops, unless it has outputs enough to hide that. Atomics do not."""


@jit
def _clamped(output: tl.tensor, mapping: tl.tuple) -> tl.tensor:
    return tl.minimum(tl.maximum(coordinate(output, mapping), 0), (mapping.size - 1).to(mapping.scale.dtype))


@jit
def _neighbour(position: tl.tensor, j: tl.tensor, mapping: tl.tuple) -> tl.tuple:
    centre = _clamped(position, mapping)
    first = centre.to(position.dtype)
    fraction = centre - first.to(centre.dtype)
    return first, j, tl.where(first < mapping.size - 1, 2, 1), tl.where(j == 0, 1 - fraction, fraction)


@jit
def _reader(position: tl.tensor, j: tl.tensor, mapping: tl.tuple) -> tl.tuple:
    first, count = outputs_near(position, 1, mapping)
    centre = _clamped(first.to(mapping.scale.dtype) + j, mapping)
    return first, j, count, 1 - tl.abs(centre - position.to(centre.dtype))


@cached
def _window(resizing: Resizing, align_corners: bool, dtype: torch.dtype, backward: bool) -> Window | None:
    size, resized, _ = resizing
    if size == resized:
        return None
    if align_corners:
        scale, half = rounded((size - 1) / (resized - 1), dtype) if resized > 1 else 0, 0.0
    else:
        scale, half = scale_of(*resizing, dtype), 0.5
    mapping = mapping_of(size, resized, scale, half, half, dtype)
    if backward:
        return Window(_reader, mapping, most_outputs_near(mapping, 1), costly=mapping.rounds)
    return Window(_neighbour, mapping, 2)


def linear(plan: Plan, x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: float | None) -> Tensor:
    dims = resizings(x.shape, sizes, factors)
    out = allocate_resized(plan, x, sizes)
    windows = [_window(dim, align_corners, compute_type(x.dtype), False) for dim in dims]
    gather_windows(plan, WEIGHTED_SUM, [out], [x], windows)
    return out


def linear_backward(
    plan: Plan, grad: Tensor, sizes: Sequence[int], shape: Sequence[int], align_corners: bool, *factors: float | None
) -> Tensor:
    dims = resizings(shape, sizes, factors)
    out = allocate_gradient(plan, grad, sizes, shape, contiguous=False)
    windows = [_window(dim, align_corners, compute_type(grad.dtype), True) for dim in dims]
    taps = math.prod([window.taps for window in windows if window])
    if taps > MAX_SERIAL_TAPS and out.numel < 8 * plan.device.multiprocessors:
        raise Decline("native is faster")
    gather_windows(plan, WEIGHTED_SUM, [out], [grad], windows)
    return out


for _rank, _stem in enumerate(("linear", "bilinear", "trilinear"), 1):
    _covers = "`linear`, `bilinear` and `trilinear`, without antialiasing" if _rank == 1 else ""
    register_resizing(f"upsample_{_stem}{_rank}d", _rank, linear, linear_backward, "upsample_linear", _covers)
