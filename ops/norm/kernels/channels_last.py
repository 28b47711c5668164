"""The middle launch of channels_last_norm.py: from the sums of each channel and chunk to those of each group."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.addressing import as_vector, cdiv, index_type
from ...core.dtypes import divide
from ...core.language import jit, tl
from ...core.plan import Number, Plan, ScalarArgument, Tensor, integer
from ...engines.moments import inverse_deviation
from ...engines.rows import load_vector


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
