"""Group and instance norm that keep a tensor channels_last, on the kernels of kernels/channels_last.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core.addressing import as_vector, cdiv, dims_of, index_type, operand
from ..core.dtypes import HALVES, compute_type
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.plan import Operand, Plan, Scalar, Tensor, integer, require
from ..core.registry import register
from ..core.strides import copy_strides
from ..engines.reduction import MAX_CHAIN, reduce_dims
from .arguments import check_fused, check_statistics, fused_gradients, group_example
from .kernels.channels_last import channel_results, channel_sums, pixel_tile, pool_channels


class _Passes:
    """How one call is divided among programs, which its first and last launch fraction."""

    def __init__(self, plan: Plan, x: Tensor, grad: Tensor | None, groups: int) -> None:
        self.plan, self.tensors = plan, [x, grad or x]
        self.samples, self.channels, self.pixels = *x.shape[:2], math.prod(x.shape[2:])
        self.tile = tile = pixel_tile(self.channels, max([one.dtype.itemsize for one in self.tensors]))
        blocks, steps = self.samples * cdiv(self.channels, tile.columns), cdiv(self.pixels, tile.rows)
        # Enough programs for several waves, unless they would then spend their time on their sums.
        each = min(max(8, blocks * steps // (32 * plan.device.multiprocessors)), MAX_CHAIN * (1 + (x.dtype in HALVES)))
        self.length = tile.rows * cdiv(steps, cdiv(steps, each))
        self.chunks = cdiv(self.pixels, self.length)
        self.programs, self.inputs = blocks * self.chunks, (_by_pixel(x), grad and _by_pixel(grad))
        sizes = integer(self.channels, x.vector), integer(self.channels // groups), integer(self.length)
        self.extent = integer(self.pixels), *sizes

    def sums(self, statistics: tuple[Tensor, ...] | None) -> tuple[Tensor, Tensor]:
        shape, compute = (self.samples * self.chunks, self.channels), compute_type(self.tensors[0].dtype)
        sums = self.plan.allocate(compute, shape), self.plan.allocate(compute, shape)
        self.launch(channel_sums, statistics, sums)
        return sums

    def launch(self, kernel: Any, *arguments: Any) -> None:
        tile = self.tile
        constants = tile.rows, tile.columns, tile.stages, index_type(*self.tensors)
        self.plan.launch(kernel, self.programs, *self.inputs, *arguments, self.extent, *constants, threads=tile.threads)


def _by_pixel(tensor: Tensor) -> Operand:
    """With an axis each for the samples, the pixels and the channels."""
    return operand(tensor, dims_of(tensor, 0, 1), dims_of(tensor, 2), dims_of(tensor, 1, 2))


def _example(x: MainInput) -> Arguments:
    samples, channels, _ = x.as_images()
    groups, images = math.gcd(channels, 32), x.like((samples, *x.shape[2:], channels)).movedim(-1, 1)
    statistic = x.statistic(samples * groups)
    return group_example(x) | dict(x=images, grad=images, groups=groups, mean=statistic, rstd=statistic)


_EXAMPLE = Example(_example, IMAGES)


@register(
    "channels_last_norm",
    "channels_last_norm",
    namespace="xpu_extension",
    covers="What [fused modules](fuse.md) call",
    example=_EXAMPLE,
)
def forward(
    plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Scalar, dtype: torch.dtype, groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    require(len(x.shape) > 2 and groups > 0 and x.shape[1] % groups == 0)
    compute, passes = check_fused(plan, x, x.shape[1], weight, bias, dtype=dtype), _Passes(plan, x, None, groups)
    y = plan.allocate(dtype, x.shape, copy_strides(x))
    statistics = pool_channels(plan, passes.sums(None), None, eps.passed_as(compute), passes.extent, passes.samples)
    passes.launch(channel_results, statistics, as_vector(weight), as_vector(bias), _by_pixel(y))
    return y, *statistics


@register(
    "channels_last_norm_backward", "channels_last_norm", backward=True, namespace="xpu_extension", example=_EXAMPLE
)
def backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    output_mask: Sequence[bool],
    eps: Scalar,
    dtype: torch.dtype,
    groups: int,
) -> tuple[Tensor, ...]:
    """`dtype` is that of the parameters."""
    require(len(x.shape) > 2 and groups > 0 and x.shape[1] % groups == 0 and grad.shape == x.shape)
    compute, passes = check_fused(plan, x, x.shape[1], weight, dtype=grad.dtype), _Passes(plan, x, grad, groups)
    check_statistics(x.shape[0] * groups, compute, means, rstds)
    require(means.strides == rstds.strides == (1,))
    d_x, d_weight, d_bias = fused_gradients(plan, x, x.shape[1], dtype, output_mask)
    sums = passes.sums((means, rstds))
    if d_x.numel:
        pooled = pool_channels(plan, sums, weight, None, passes.extent, passes.samples)
        passes.launch(channel_results, (means, rstds, *pooled), as_vector(weight), None, _by_pixel(d_x))
    for partials, out in ((sums[1], d_weight), (sums[0], d_bias)):
        if out.numel:
            reduce_dims(plan, partials, [0], False, dtype, round_first=False, out=out)
    return d_x, d_weight, d_bias
