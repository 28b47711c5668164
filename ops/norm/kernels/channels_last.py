"""Group and instance norm on a channels_last tensor. The maths is in group_backward.py.

A group's elements are spread over every pixel, so each pass takes three launches: two sums for each channel over a
chunk of pixels, then those pooled for each group, then the result. The last one starts where the first ended, to find
some of its input still in cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...core.addressing import as_vector, cdiv, index_type, offsets, power_of_two
from ...core.dtypes import convert, divide
from ...core.language import jit, tl
from ...core.plan import VECTOR_BYTES, Number, Plan, ScalarArgument, Tensor, integer
from ...engines.moments import inverse_deviation
from ...engines.rows import RowTile, load_vector
from .groups import pivot_of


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
def _entries(sums: tl.tuple, group: tl.tensor, live: tl.tensor, entry: tl.tensor, extent: tl.tuple) -> tl.tuple:
    """The two sums of these entries of each group, the pixels behind them, and their channels. Zero past the end."""
    pixels, channels, per_group, length = extent
    chunks, groups = tl.cdiv(pixels, length), channels // per_group
    chunk, channel = entry // per_group, group % groups * per_group + entry % per_group
    at, mask = (group // groups * chunks + chunk) * channels + channel, live & (chunk < chunks)
    counts = tl.where(chunk < chunks, tl.minimum(length, pixels - chunk * length), 0)
    return tl.load(sums[0] + at, mask, 0), tl.load(sums[1] + at, mask, 0), counts.to(sums[0].dtype.element_ty), channel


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
    COMPUTE: tl.constexpr = sums[0].dtype.element_ty
    group = tl.program_id(0).to(INDEX) * GROUPS + tl.arange(0, GROUPS)[:, None]
    lane, live = tl.arange(0, ENTRIES)[None, :].to(INDEX), group < count
    entries, size = tl.cdiv(extent[0], extent[3]).to(INDEX) * extent[2], extent[0].to(COMPUTE) * extent[2].to(COMPUTE)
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
        origin = _entries(sums, group, live, tl.zeros((1, 1), INDEX), extent)[0]
        for start in range(0, entries, ENTRIES):
            means, _, counts, _ = _entries(sums, group, live, start + lane, extent)
            firsts += counts * (means - origin)
        first = origin + divide(tl.sum(firsts, 1, keep_dims=True), size)
        for start in range(0, entries, ENTRIES):
            means, squares, counts, _ = _entries(sums, group, live, start + lane, extent)
            seconds += squares + counts * (means - first) * (means - first)
        second = inverse_deviation(divide(tl.sum(seconds, 1, keep_dims=True), size), eps)
    tl.store(pooled[0] + group, first, live)
    tl.store(pooled[1] + group, second, live)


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


def pool_channels(
    plan: Plan,
    sums: tuple[Tensor, Tensor],
    weight: Tensor | None,
    eps: ScalarArgument | None,
    extent: Sequence[Number],
    samples: int,
) -> tuple[Tensor, Tensor]:
    """`extent` is (pixels, channels, channels in a group, pixels in a chunk)."""
    count = samples * int(extent[1].value // extent[2].value)
    pooled = plan.allocate(sums[0].dtype, (count,)), plan.allocate(sums[0].dtype, (count,))
    # Two widths suffice for so little work, and each further one would be a compilation.
    entries = 32 if sums[0].numel <= 128 * count else 512
    arguments = sums, as_vector(weight), eps, pooled, tuple(extent), integer(count)
    plan.launch(pool_groups, cdiv(count, 512 // entries), *arguments, 512 // entries, entries, index_type(sums[0]))
    return pooled
