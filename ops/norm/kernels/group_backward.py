"""Backward pass of group and instance norm.

With n = (x - mean) * rstd and the upstream gradient g, let G = sum(g) and S = sum(g * n) over each plane:

    d_weight = sum(S),  d_bias = sum(G)                                      (over the samples)
    d_x = (g * weight - (sum(weight * G) + n * sum(weight * S)) / count) * rstd   (over the group's channels)

Groups too large for registers are in split_group_backward.py.
"""

from __future__ import annotations

from ...core.addressing import as_vector, cdiv, index_type, offsets
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Tensor, integer, real
from ...engines.partial_sums import allocate_partials, partial_sum_programs, sum_partials
from ...engines.rows import load_vector
from .groups import GroupShape, channel_weights, group_tile, part_masks, pivot_of, plane_sum, tile_indices
from .split_group_backward import split_group_gradients


@jit
def group_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    d_x: tl.tuple,
    weight_shares: tl.tensor,
    bias_shares: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    size: tl.tensor,
    per_element: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.tuple,
    FIXED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program keeps to one block of groups, and takes every so-many-th sample."""
    COMPUTE: tl.constexpr = per_element.dtype
    blocks = tl.cdiv(groups, GROUPS)
    program = tl.program_id(0).to(INDEX) // blocks
    first = tl.program_id(0).to(INDEX) % blocks * GROUPS
    group, channel, columns = tile_indices(first, GROUPS, CHANNELS, COLUMNS, PARTS)
    live = group < groups
    present = live & (channel < channels)
    masks = part_masks(present, columns, size, PARTS)
    weights = channel_weights(weight, group, channel, present, COMPUTE)
    d_weight = tl.zeros((GROUPS, CHANNELS, 1), COMPUTE)
    d_bias = tl.zeros((GROUPS, CHANNELS, 1), COMPUTE)

    for sample in range(program, samples, tl.num_programs(0).to(INDEX) // blocks):
        row = sample * groups + group
        g = [tl.load(grad[0] + offsets(grad, (row, channel, columns[i])), masks[i], 0).to(COMPUTE) for i in PARTS]
        values = [tl.load(x[0] + offsets(x, (row, channel, columns[i])), masks[i], 0).to(COMPUTE) for i in PARTS]
        mean, rstd = load_vector(means, row, live, COMPUTE), load_vector(rstds, row, live, COMPUTE)
        n, level = [(value - mean) * rstd for value in values], plane_sum(g)
        # Only a long sum in full precision shows the rounding that the pivot avoids.
        if COLUMNS * len(PARTS) > 256 and x[0].dtype.element_ty == COMPUTE:
            pivot = pivot_of(mean, rstd)
            slope = (plane_sum([g[i] * (values[i] - pivot) for i in PARTS]) - (mean - pivot) * level) * rstd
        else:
            slope = plane_sum([g[i] * n[i] for i in PARTS])
        d_weight += slope
        d_bias += level
        if d_x is not None:
            if not FIXED:
                level = tl.sum(level * weights, 1, keep_dims=True) * per_element
                slope = tl.sum(slope * weights, 1, keep_dims=True) * per_element
            for i in tl.static_range(len(PARTS)):
                h = g[i] * weights
                if not FIXED:
                    h = h - level - n[i] * slope
                pointers = d_x[0] + offsets(d_x, (row, channel, columns[i]))
                tl.store(pointers, convert(h * rstd, d_x[0].dtype.element_ty), masks[i])

    share = (program * groups + group) * channels + channel
    if weight_shares is not None:
        tl.store(weight_shares + share, convert(d_weight, weight_shares.dtype.element_ty), present)
    if bias_shares is not None:
        tl.store(bias_shares + share, convert(d_bias, bias_shares.dtype.element_ty), present)


def group_gradients(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    planes: GroupShape,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool = False,
) -> None:
    """Fill whichever of the outputs are given. `fixed_statistics` were not computed from x."""
    outputs = [out for out in (d_weight, d_bias) if out]
    inputs = (
        *(planes.operand(grad), planes.operand(x), planes._replace(samples=1).parameter(weight)),
        *(as_vector(means), as_vector(rstds), d_x and planes.operand(d_x)),
    )
    index = index_type(grad, x, means, rstds, weight or x)
    tile = group_tile(planes.channels, planes.size, x.dtype.itemsize, 2)
    if tile is None:
        split_group_gradients(plan, inputs, planes, d_weight, d_bias, fixed_statistics, index)
        return
    blocks, count = cdiv(planes.groups, tile.groups), planes.channels * planes.size
    programs = partial_sum_programs(x, planes.samples, planes.samples, outputs)
    shares = allocate_partials(plan, programs, outputs)
    plan.launch(
        group_backward,
        programs * blocks,
        *(*inputs, d_weight and shares[0], d_bias and shares[-1]),
        *(integer(planes.samples), integer(planes.groups), *planes.extent(x.vector)),
        real(1 / count, compute_type(x.dtype)),
        *(*tile.constants(), fixed_statistics, index),
        threads=tile.threads,
        fuse_multiply_add=count > 1,  # as in the row norms
    )
    sum_partials(plan, shares, outputs)
