"""Group and instance norm on a channels_last tensor. The maths is in group_backward.py.

A group's elements are spread over every pixel, so each pass takes three launches: two sums for each channel over a
chunk of pixels, then those pooled for each group, then the result. The last one starts where the first ended, to find
some of its input still in cache.
"""

from __future__ import annotations

from typing import NamedTuple

from ...core.addressing import as_vector, cdiv, index_type, offsets, power_of_two
from ...core.dtypes import convert, divide
from ...core.language import jit, tl
from ...core.plan import VECTOR_BYTES, Number, Plan, ScalarArgument, Tensor, integer
from ...engines.moments import inverse_deviation
from ...engines.rows import RowTile, load_vector
from .groups import pivot_of


class Extent(NamedTuple):
    pixels: Number
    channels: Number
    per_group: Number
    """Channels in a group."""
    per_chunk: Number
    """Pixels in a chunk."""


class Pair(NamedTuple):
    """Two numbers for each channel of each chunk, or for each group. The kernel that writes them says which."""

    first: Tensor
    second: Tensor


class GroupStatistics(NamedTuple):
    """Each holds a number for each group. Only d_x needs the last two."""

    means: Tensor
    rstds: Tensor
    grad_sums: Tensor | None = None
    grad_dots: Tensor | None = None


@jit
def _place(program: tl.tensor, extent: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """The program's sample, chunk, first and last pixel, channels, and their groups counted over all samples."""
    pixels, channels, per_group, per_chunk = extent
    blocks, chunks = tl.cdiv(channels, CHANNELS), tl.cdiv(pixels, per_chunk)
    channel = program % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    chunk = program // blocks
    sample, start = chunk // chunks, chunk % chunks * per_chunk
    stop = tl.minimum(start + per_chunk, pixels)
    return sample, chunk, start, stop, channel, (sample * channels + channel) // per_group


@jit
def channel_sums(
    x: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tuple,
    sums: tl.tuple,
    extent: tl.tuple,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """The mean and the sum of squared deviations, or with `grad` the sums of g and of g * n.

    The tile's rows are pixels, and its columns are channels.
    """
    COMPUTE: tl.constexpr = sums.first.dtype.element_ty
    sample, chunk, start, stop, channel, group = _place(tl.program_id(0).to(INDEX), extent, TILE.columns)
    lane, present = tl.arange(0, TILE.rows)[:, None], channel < extent.channels
    if grad is None:
        # As in moments.streamed, each lane sums deviations from an element of its own.
        pivot = tl.load(x[0] + offsets(x, (sample, start + lane, channel)), present & (start + lane < stop), 0)
        pivot = pivot.to(COMPUTE)
    else:
        mean, rstd = tl.load(statistics.means + group, present, 0), tl.load(statistics.rstds + group, present, 0)
        pivot = pivot_of(mean, rstd)
    firsts, seconds = tl.zeros((TILE.rows, TILE.columns), COMPUTE), tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    for pixel in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        at, mask = (sample, pixel + lane, channel), present & (pixel + lane < stop)
        deviations = tl.where(mask, tl.load(x[0] + offsets(x, at), mask, 0).to(COMPUTE) - pivot, 0)
        factors = deviations if grad is None else tl.load(grad[0] + offsets(grad, at), mask, 0).to(COMPUTE)
        firsts += factors
        seconds += factors * deviations
    if grad is None:
        counts = tl.cdiv(tl.maximum(stop - start - lane, 0), TILE.rows).to(COMPUTE)
        shifts, fraction = firsts / tl.maximum(counts, 1), counts / (stop - start).to(COMPUTE)
        origin = tl.sum(fraction * (pivot + shifts), 0, keep_dims=True)  # rounded, which `centre` makes up for
        centres = pivot - origin + shifts
        centre = tl.sum(fraction * centres, 0, keep_dims=True)
        second = tl.sum(seconds - firsts * shifts + counts * (centres - centre) * (centres - centre), 0, keep_dims=True)
        first = origin + centre
    else:
        first = tl.sum(firsts, 0, keep_dims=True)
        second = (tl.sum(seconds, 0, keep_dims=True) - (mean - pivot) * first) * rstd
    tl.store(sums.first + (chunk * extent.channels + channel), first, present)
    tl.store(sums.second + (chunk * extent.channels + channel), second, present)


@jit
def _entries(sums: tl.tuple, group: tl.tensor, live: tl.tensor, entry: tl.tensor, extent: tl.tuple) -> tl.tuple:
    """The two sums of these entries of each group, the pixels behind them, and their channels. Zero past the end."""
    pixels, channels, per_group, per_chunk = extent
    chunks, groups = tl.cdiv(pixels, per_chunk), channels // per_group
    chunk, channel = entry // per_group, group % groups * per_group + entry % per_group
    at, mask = (group // groups * chunks + chunk) * channels + channel, live & (chunk < chunks)
    counts = tl.where(chunk < chunks, tl.minimum(per_chunk, pixels - chunk * per_chunk), 0)
    first, second = tl.load(sums.first + at, mask, 0), tl.load(sums.second + at, mask, 0)
    return first, second, counts.to(first.dtype), channel


@jit
def pool_groups(
    sums: tl.tuple,
    weight: tl.tuple,
    eps: tl.tensor,
    pooled: tl.tuple,
    extent: tl.tuple,
    count: tl.tensor,
    GROUPS: tl.constexpr,
    ENTRIES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """With `eps` the mean and rstd. Without, the weighted means of the two sums: grad_sum and grad_dot."""
    COMPUTE: tl.constexpr = sums.first.dtype.element_ty
    group = tl.program_id(0).to(INDEX) * GROUPS + tl.arange(0, GROUPS)[:, None]
    lane, live = tl.arange(0, ENTRIES)[None, :].to(INDEX), group < count
    entries = tl.cdiv(extent.pixels, extent.per_chunk).to(INDEX) * extent.per_group
    size = extent.pixels.to(COMPUTE) * extent.per_group.to(COMPUTE)
    firsts, seconds = tl.zeros((GROUPS, ENTRIES), COMPUTE), tl.zeros((GROUPS, ENTRIES), COMPUTE)
    if eps is None:
        for start in range(0, entries, ENTRIES):
            grad_sums, grad_dots, _, channel = _entries(sums, group, live, start + lane, extent)
            weights = 1 if weight is None else load_vector(weight, channel, live, COMPUTE)
            firsts += grad_sums * weights
            seconds += grad_dots * weights
        first = divide(tl.sum(firsts, 1, keep_dims=True), size)
        second = divide(tl.sum(seconds, 1, keep_dims=True), size)
    else:
        origin = _entries(sums, group, live, tl.zeros((1, 1), INDEX), extent)[0]  # the first entry's mean
        for start in range(0, entries, ENTRIES):
            means, _, counts, _ = _entries(sums, group, live, start + lane, extent)
            firsts += counts * (means - origin)
        first = origin + divide(tl.sum(firsts, 1, keep_dims=True), size)
        for start in range(0, entries, ENTRIES):
            means, squares, counts, _ = _entries(sums, group, live, start + lane, extent)
            seconds += squares + counts * (means - first) * (means - first)
        second = inverse_deviation(divide(tl.sum(seconds, 1, keep_dims=True), size), eps)
    tl.store(pooled.first + group, first, live)
    tl.store(pooled.second + group, second, live)


@jit
def channel_results(
    x: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    extent: tl.tuple,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """y, or with `grad` d_x."""
    COMPUTE: tl.constexpr = statistics.means.dtype.element_ty
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    sample, _, start, stop, channel, group = _place(program, extent, TILE.columns)
    lane, present = tl.arange(0, TILE.rows)[:, None], channel < extent.channels
    mean, rstd = tl.load(statistics.means + group, present, 0), tl.load(statistics.rstds + group, present, 0)
    if grad is not None:
        grad_sum = tl.load(statistics.grad_sums + group, present, 0)
        grad_dot = tl.load(statistics.grad_dots + group, present, 0)
    scale = rstd if weight is None else rstd * load_vector(weight, channel, present, COMPUTE)
    if bias is not None:
        shift = load_vector(bias, channel, present, COMPUTE)
    if grad is not None:
        grad_sum, grad_dot = grad_sum * rstd, grad_dot * rstd * rstd
    for pixel in tl.range(start, stop, TILE.rows, num_stages=TILE.stages):
        at, mask = (sample, pixel + lane, channel), present & (pixel + lane < stop)
        values = tl.load(x[0] + offsets(x, at), mask, 0).to(COMPUTE) - mean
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


def pool_channels(
    plan: Plan, sums: Pair, weight: Tensor | None, eps: ScalarArgument | None, extent: Extent, samples: int
) -> Pair:
    """The middle launch, `pool_groups`."""
    count, compute = samples * int(extent.channels.value // extent.per_group.value), sums.first.dtype
    pooled = Pair(plan.allocate(compute, (count,)), plan.allocate(compute, (count,)))
    # Two widths suffice for so little work, and each further one would be a compilation.
    entries = 32 if sums.first.numel <= 128 * count else 512
    groups = 512 // entries
    plan.launch(
        pool_groups,
        cdiv(count, groups),
        sums=sums,
        weight=as_vector(weight),
        eps=eps,
        pooled=pooled,
        extent=extent,
        count=integer(count),
        GROUPS=groups,
        ENTRIES=entries,
        INDEX=index_type(sums.first),
    )
    return pooled
