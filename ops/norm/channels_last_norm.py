"""Group and instance norm that keep a tensor channels_last. The maths is in kernels/group_backward.py.

A group's elements are spread over every pixel, so each pass takes three launches: two sums for each channel over a
chunk of pixels, then those pooled for each group, then the result. The last one starts where the first ended, to find
some of its input still in cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core.addressing import as_vector, cdiv, dims_of, index_type, offsets, operand, power_of_two
from ..core.dtypes import HALVES, compute_type, convert
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Operand, Plan, Scalar, Tensor, integer, require
from ..core.registry import register
from ..core.strides import copy_strides
from ..engines.reduction import MAX_CHAIN, reduce_dims
from ..engines.rows import RowTile, load_vector
from .arguments import check_fused, check_statistics, fused_gradients, group_example
from .kernels.channels_last import pool_channels
from .kernels.groups import pivot_of


@jit
def _place(program: tl.tensor, extent: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """The program's sample, chunk, first and last pixel, channels, and their groups counted over all samples."""
    pixels, channels, per_group, length = extent
    blocks, chunks = tl.cdiv(channels, CHANNELS), tl.cdiv(pixels, length)
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    chunk = program // blocks
    sample, start = chunk // chunks, chunk % chunks * length
    return (
        sample,
        chunk,
        start,
        tl.minimum(start + length, pixels),
        channel,
        (sample * channels + channel) // per_group,
    )


@jit
def channel_sums(
    x: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tuple,
    sums: tl.tuple,
    extent: tl.tuple,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The mean and the sum of squared deviations, or with `grad` the sums of g and of g * n."""
    COMPUTE: tl.constexpr = sums[0].dtype.element_ty
    sample, chunk, start, stop, channel, group = _place(tl.program_id(0).to(INDEX), extent, CHANNELS)
    lane, present = tl.arange(0, ROWS)[:, None], channel < extent[1]
    if grad is None:
        # As in moments.streamed, each lane sums deviations from an element of its own.
        pivot = tl.load(x[0] + offsets(x, (sample, start + lane, channel)), present & (start + lane < stop), 0)
        pivot = pivot.to(COMPUTE)
    else:
        mean, rstd = tl.load(statistics[0] + group, present, 0), tl.load(statistics[1] + group, present, 0)
        pivot = pivot_of(mean, rstd)
    firsts, seconds = tl.zeros((ROWS, CHANNELS), COMPUTE), tl.zeros((ROWS, CHANNELS), COMPUTE)
    for pixel in tl.range(start, stop, ROWS, num_stages=STAGES):
        at, mask = (sample, pixel + lane, channel), present & (pixel + lane < stop)
        deviations = tl.where(mask, tl.load(x[0] + offsets(x, at), mask, 0).to(COMPUTE) - pivot, 0)
        factors = deviations if grad is None else tl.load(grad[0] + offsets(grad, at), mask, 0).to(COMPUTE)
        firsts += factors
        seconds += factors * deviations
    if grad is None:
        counts = tl.cdiv(tl.maximum(stop - start - lane, 0), ROWS).to(COMPUTE)
        shifts, fraction = firsts / tl.maximum(counts, 1), counts / (stop - start).to(COMPUTE)
        origin = tl.sum(fraction * (pivot + shifts), 0, keep_dims=True)  # rounded, which `centre` makes up for
        centres = pivot - origin + shifts
        centre = tl.sum(fraction * centres, 0, keep_dims=True)
        second = tl.sum(seconds - firsts * shifts + counts * (centres - centre) * (centres - centre), 0, keep_dims=True)
        first = origin + centre
    else:
        first = tl.sum(firsts, 0, keep_dims=True)
        second = (tl.sum(seconds, 0, keep_dims=True) - (mean - pivot) * first) * rstd
    tl.store(sums[0] + (chunk * extent[1] + channel), first, present)
    tl.store(sums[1] + (chunk * extent[1] + channel), second, present)


@jit
def channel_results(
    x: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    extent: tl.tuple,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """y, or with `grad` d_x. Then the mean and rstd in `statistics` are followed by grad_sum and grad_dot."""
    COMPUTE: tl.constexpr = statistics[0].dtype.element_ty
    sample, _, start, stop, channel, group = _place(
        (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX), extent, CHANNELS
    )
    lane, present = tl.arange(0, ROWS)[:, None], channel < extent[1]
    known = [tl.load(pointer + group, present, 0) for pointer in statistics]
    scale = known[1] if weight is None else known[1] * load_vector(weight, channel, present, COMPUTE)
    if bias is not None:
        shift = load_vector(bias, channel, present, COMPUTE)
    if grad is not None:
        grad_sum, grad_dot = known[2] * known[1], known[3] * known[1] * known[1]
    for pixel in tl.range(start, stop, ROWS, num_stages=STAGES):
        at, mask = (sample, pixel + lane, channel), present & (pixel + lane < stop)
        values = tl.load(x[0] + offsets(x, at), mask, 0).to(COMPUTE) - known[0]
        if grad is None:
            values = values * scale if bias is None else values * scale + shift
        else:
            values = tl.load(grad[0] + offsets(grad, at), mask, 0).to(COMPUTE) * scale - grad_sum - values * grad_dot
        tl.store(out[0] + offsets(out, at), convert(values, out[0].dtype.element_ty), mask)


def pixel_tile(channels: int, itemsize: int) -> RowTile:
    """Two vectors for each thread. Prefetching single elements would be slower than none."""
    vector = VECTOR_BYTES // itemsize
    columns = min(power_of_two(channels), 64)
    return RowTile(256 * vector // columns, columns, 128, stages=1 if channels % vector else 4)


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
