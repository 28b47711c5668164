"""Group and instance norm that keep a tensor channels_last, on the kernels of kernels/channels_last.py."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.addressing import as_vector, cdiv, dims_of, index_type, operand
from ..core.dtypes import HALVES, compute_type
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.plan import Operand, Plan, Scalar, Tensor, integer, require
from ..core.registry import register
from ..core.strides import copy_strides
from ..engines.reduction import MAX_CHAIN, reduce_dims
from .arguments import check_fused, check_statistics, fused_gradients, group_example
from .kernels.channels_last import (
    Extent,
    GroupStatistics,
    Pair,
    channel_results,
    channel_sums,
    pixel_tile,
    pool_channels,
)


class _Passes:
    """How one call is divided among programs, which its first and last launch share."""

    def __init__(self, plan: Plan, x: Tensor, grad: Tensor | None, groups: int) -> None:
        samples, channels = x.shape[:2]
        pixels = math.prod(x.shape[2:])
        tile = pixel_tile(channels, max(x.dtype.itemsize, (grad or x).dtype.itemsize))
        blocks, steps = samples * cdiv(channels, tile.columns), cdiv(pixels, tile.rows)
        # Enough programs for several waves, unless they would then spend their time on their sums.
        each = min(max(8, blocks * steps // (32 * plan.device.multiprocessors)), MAX_CHAIN * (1 + (x.dtype in HALVES)))
        per_chunk = tile.rows * cdiv(steps, cdiv(steps, each))
        chunks = cdiv(pixels, per_chunk)
        self.plan, self.tile, self.programs, self.index = plan, tile, blocks * chunks, index_type(x, grad or x)
        self.x, self.grad = _by_pixel(x), grad and _by_pixel(grad)
        self.sums_shape = samples * chunks, channels
        self.extent = Extent(
            integer(pixels), integer(channels, x.vector), integer(channels // groups), integer(per_chunk)
        )

    def sums(self, statistics: GroupStatistics | None) -> Pair:
        compute = compute_type(self.x.tensor.dtype)
        sums = Pair(self.plan.allocate(compute, self.sums_shape), self.plan.allocate(compute, self.sums_shape))
        self.plan.launch(
            channel_sums,
            self.programs,
            x=self.x,
            grad=self.grad,
            statistics=statistics,
            sums=sums,
            extent=self.extent,
            TILE=self.tile.constants(peeled=1),
            INDEX=self.index,
            threads=self.tile.threads,
        )
        return sums

    def results(self, statistics: GroupStatistics, weight: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
        self.plan.launch(
            channel_results,
            self.programs,
            x=self.x,
            grad=self.grad,
            statistics=statistics,
            weight=as_vector(weight),
            bias=as_vector(bias),
            out=_by_pixel(out),
            extent=self.extent,
            TILE=self.tile.constants(peeled=1),
            INDEX=self.index,
            threads=self.tile.threads,
        )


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
    means, rstds = pool_channels(plan, passes.sums(None), None, eps.passed_as(compute), passes.extent, x.shape[0])
    passes.results(GroupStatistics(means, rstds), weight, bias, y)
    return y, means, rstds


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
    sums = passes.sums(GroupStatistics(means, rstds))
    if d_x.numel:
        grad_sums, grad_dots = pool_channels(plan, sums, weight, None, passes.extent, x.shape[0])
        passes.results(GroupStatistics(means, rstds, grad_sums, grad_dots), weight, None, d_x)
    for partials, out in ((sums.second, d_weight), (sums.first, d_bias)):
        if out.numel:
            reduce_dims(plan, partials, [0], False, dtype, round_first=False, out=out)
    return d_x, d_weight, d_bias
