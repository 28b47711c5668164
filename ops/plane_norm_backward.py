"""Backward pass of group and instance norm.

With n = (x - mean) * rstd and the upstream gradient g, let G = sum(g) and S = sum(g * n) over each plane:

    d_weight = sum(S),  d_bias = sum(G)                                      (over the samples)
    d_x = (g * weight - (sum(weight * G) + n * sum(weight * S)) / count) * rstd   (over the group's channels)

Groups that fit in registers take one pass. Larger ones take a pass for G and S, and another for d_x.
"""

from __future__ import annotations

from typing import Any

from .addressing import as_matrix, as_vector, cdiv, dims_of, index_type, merge, offsets, operand, power_of_two
from .arithmetic import multiply
from .dtypes import compute_type, convert
from .gradient_sums import load_normalised, sum_gradients
from .language import jit, tl
from .plan import Operand, Plan, Tensor, integer, real
from .planes import Planes, group_tile, tile_indices
from .pointwise import map_elements
from .reduction import reduce_dims
from .rows import load_vector
from .shares import allocate_shares, sharing_programs, sum_shares


@jit
def plane_norm_backward(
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
    INDEX: tl.constexpr,
) -> None:
    """A program keeps to one block of groups, and takes every so-many-th sample."""
    COMPUTE: tl.constexpr = per_element.dtype
    blocks = tl.cdiv(groups, GROUPS)
    program = tl.program_id(0).to(INDEX) // blocks
    group, channel, column = tile_indices(tl.program_id(0).to(INDEX) % blocks * GROUPS, GROUPS, CHANNELS, COLUMNS)
    live = group < groups
    present = live & (channel < channels)
    mask = present & (column < size)
    weights = tl.full((GROUPS, CHANNELS, 1), 1, COMPUTE)
    if weight is not None:
        weights = tl.load(weight[0] + offsets(weight, (group, channel)), present, 0).to(COMPUTE)
    d_weight = tl.zeros((GROUPS, CHANNELS, 1), COMPUTE)
    d_bias = tl.zeros((GROUPS, CHANNELS, 1), COMPUTE)

    for sample in range(program, samples, tl.num_programs(0).to(INDEX) // blocks):
        row = sample * groups + group
        g = tl.load(grad[0] + offsets(grad, (row, channel, column)), mask, 0).to(COMPUTE)
        values = tl.load(x[0] + offsets(x, (row, channel, column)), mask, 0).to(COMPUTE)
        rstd = load_vector(rstds, row, live, COMPUTE)
        n = (values - load_vector(means, row, live, COMPUTE)) * rstd
        level, slope = tl.sum(g, 2, keep_dims=True), tl.sum(g * n, 2, keep_dims=True)
        d_weight += slope
        d_bias += level
        if d_x is not None:
            level = tl.sum(level * weights, 1, keep_dims=True) * per_element
            slope = tl.sum(slope * weights, 1, keep_dims=True) * per_element
            result = convert((g * weights - level - n * slope) * rstd, d_x[0].dtype.element_ty)
            tl.store(d_x[0] + offsets(d_x, (row, channel, column)), result, mask)

    share = (program * groups + group) * channels + channel
    if weight_shares is not None:
        tl.store(weight_shares + share, convert(d_weight, weight_shares.dtype.element_ty), present)
    if bias_shares is not None:
        tl.store(bias_shares + share, convert(d_bias, bias_shares.dtype.element_ty), present)


@jit
def plane_gradient(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    levels: tl.tuple,
    slopes: tl.tuple,
    d_x: tl.tuple,
    rows: tl.tensor,
    size: tl.tensor,
    per_element: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """d_x with a row for each plane. Without `levels` and `slopes`, the statistics did not depend on x."""
    COMPUTE: tl.constexpr = per_element.dtype
    blocks = tl.cdiv(size, COLUMNS)
    row = tl.program_id(0).to(INDEX) // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0).to(INDEX) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, mask = row < rows, column < size
    h = tl.load(grad[0] + offsets(grad, (row, column)), live & mask, 0).to(COMPUTE)
    if weight is not None:
        h *= load_vector(weight, row, live, COMPUTE)
    if levels is not None:
        n = load_normalised(x, means, rstds, row, live, column, mask, COMPUTE)
        h -= (load_vector(levels, row, live, COMPUTE) + n * load_vector(slopes, row, live, COMPUTE)) * per_element
    result = convert(h * load_vector(rstds, row, live, COMPUTE), d_x[0].dtype.element_ty)
    tl.store(d_x[0] + offsets(d_x, (row, column)), result, live & mask)


def plane_norm_gradients(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    planes: Planes,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool = False,
) -> None:
    """Fill whichever of the outputs are given. `fixed_statistics` were not computed from x."""
    tile = group_tile(planes.channels, planes.size, x.dtype.itemsize, 2)
    if tile is None or fixed_statistics:
        _in_two_passes(plan, grad, x, planes, weight, means, rstds, d_x, d_weight, d_bias, fixed_statistics)
        return
    outputs = [out for out in (d_weight, d_bias) if out]
    blocks, count = cdiv(planes.groups, tile.groups), planes.channels * planes.size
    programs = sharing_programs(x, planes.samples, planes.samples, outputs)
    shares = allocate_shares(plan, programs, outputs)
    plan.launch(
        plane_norm_backward,
        programs * blocks,
        *(planes.operand(grad), planes.operand(x), planes._replace(samples=1).parameter(weight)),
        *(
            as_vector(means),
            as_vector(rstds),
            d_x and planes.operand(d_x),
            d_weight and shares[0],
            d_bias and shares[-1],
        ),
        *(integer(planes.samples), integer(planes.groups), *planes.extent(x.vector)),
        real(1 / count, compute_type(x.dtype)),
        *(tile.groups, tile.channels, tile.columns, index_type(grad, x, means, rstds, weight or x)),
        threads=tile.threads,
        fuse_multiply_add=count > 1,  # as in the row norms
    )
    sum_shares(plan, shares, outputs)


def _in_two_passes(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    planes: Planes,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool,
) -> None:
    samples, groups, channels, size = planes
    rows, compute, index = x.numel // size, compute_type(x.dtype), index_type(grad, x, means, rstds, weight or x)

    def by_group(tensor: Tensor) -> Operand:
        return operand(tensor, merge([(channels, 0), *dims_of(tensor)]))

    matrices, statistics = (as_matrix(grad, 2), as_matrix(x, 2)), (by_group(means), by_group(rstds))
    sums: tuple[Any, ...] = None, None
    if d_weight or d_bias or not fixed_statistics:
        pairs = sum_gradients(plan, (*matrices, None, *statistics), rows, size, index)
        segments = pairs.shape[1]
        shape, strides = (samples, groups * channels, segments), (2 * segments * groups * channels, 2 * segments, 2)
        for which, out in enumerate((d_bias, d_weight)):
            if out:
                reduce_dims(
                    plan, pairs.view(shape, strides, which), [0, 2], False, out.dtype, round_first=False, out=out
                )
        if d_x and not fixed_statistics:
            if weight:
                both = pairs.view((*shape[:2], 2 * segments), (*strides[:2], 1))
                map_elements(
                    plan, multiply, both, [both, weight.view((weight.numel, 1), (*weight.strides, 0))], compute
                )
            if (count := channels * segments) > 1:
                pairs = reduce_dims(
                    plan, pairs.view((samples * groups, count, 2), (2 * count, 2, 1)), [1], False, compute
                )
            sums = tuple(by_group(pairs.view((samples * groups,), (2,), which)) for which in range(2))
    if d_x:
        columns = min(power_of_two(size), 256 * x.vector)
        tile_rows = 256 * x.vector // columns
        plan.launch(
            plane_gradient,
            cdiv(rows, tile_rows) * cdiv(size, columns),
            *matrices,
            weight and operand(weight, merge([*dims_of(weight), (samples, 0)])),
            *(*statistics, *sums, as_matrix(d_x, 2)),
            *(integer(rows), integer(size, x.vector), real(1 / (channels * size), compute), tile_rows, columns, index),
            threads=128,
        )
