"""Backward pass of group and instance norm on groups too large for registers; group_backward.py has the formulas.

A split of a group is some of its channels, and a chunk of their spatial positions. It is read twice, once from cache.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core.addressing import cdiv, offsets, power_of_two
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Tensor, integer, real
from ...engines.partial_sums import allocate_partials, sum_partials
from ...engines.rows import load_vector
from ...engines.split_rows import SplitTile, allocate_workspace, exchange, nothing_known
from .groups import GroupShape, channel_weights, pivot_of


@jit
def _bounds(split: tl.tensor, extent: tl.tuple) -> tl.tuple:
    """The split's first and last channel, and its first and last column. The last ones are exclusive."""
    channels, spatial_size, span, length = extent
    chunks = tl.cdiv(spatial_size, length)
    channel, column = split // chunks * span, split % chunks * length
    return channel, tl.minimum(channel + span, channels), column, tl.minimum(column + length, spatial_size)


@jit
def _measure(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    partials: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    row: tl.tensor,
    groups: tl.tensor,
    split: tl.tensor,
    extent: tl.tuple,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    SUBTILES: tl.tuple,
) -> tl.tuple:
    """Stores the split's G and S for each channel, and returns sum(weight * G) and sum(weight * S)."""
    COMPUTE: tl.constexpr = rstd.dtype
    first_channel, last_channel, start, stop = _bounds(split.to(row.dtype), extent)
    channels, spatial_size, _, length = extent
    place = ((row // groups * tl.cdiv(spatial_size, length) + start // length) * groups + row % groups) * channels
    pivot = pivot_of(mean, rstd)
    grad_sums, grad_dots = tl.zeros((CHANNELS, 1), COMPUTE), tl.zeros((CHANNELS, 1), COMPUTE)
    for base in range(first_channel, last_channel, CHANNELS):
        channel = base + tl.arange(0, CHANNELS)[:, None].to(row.dtype)
        present = channel < channels
        weights = channel_weights(weight, row % groups, channel, present, COMPUTE)
        grad_sum, grad_dot = tl.zeros((CHANNELS, LANES), COMPUTE), tl.zeros((CHANNELS, LANES), COMPUTE)
        for first in range(start, stop, LANES * len(SUBTILES)):
            columns = [first + i * LANES + tl.arange(0, LANES)[None, :].to(row.dtype) for i in SUBTILES]
            g = [
                tl.load(
                    grad[0] + offsets(grad, (row, channel, c)),
                    present & (c < spatial_size),
                    0,
                    eviction_policy="evict_last",
                )
                for c in columns
            ]
            values = [
                tl.load(
                    x[0] + offsets(x, (row, channel, c)), present & (c < spatial_size), 0, eviction_policy="evict_last"
                )
                for c in columns
            ]
            for i in tl.static_range(len(SUBTILES)):
                grad_sum += g[i].to(COMPUTE)
                grad_dot += g[i].to(COMPUTE) * (values[i].to(COMPUTE) - pivot)
        channel_sum = tl.sum(grad_sum, 1, keep_dims=True)
        channel_dot = (tl.sum(grad_dot, 1, keep_dims=True) - (mean - pivot) * channel_sum) * rstd
        if partials[0] is not None:
            tl.store(partials[0] + place + channel, convert(channel_dot, partials[0].dtype.element_ty), present)
        if partials[1] is not None:
            tl.store(partials[1] + place + channel, convert(channel_sum, partials[1].dtype.element_ty), present)
        grad_sums += channel_sum * weights
        grad_dots += channel_dot * weights
    return tl.sum(grad_sums), tl.sum(grad_dots)


@jit
def split_group_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    d_x: tl.tuple,
    partials: tl.tuple,
    workspace: tl.tuple,
    groups: tl.tensor,
    splits: tl.tensor,
    extent: tl.tuple,
    per_element: tl.tensor,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    SUBTILES: tl.tuple,
    SLOTS: tl.constexpr,
    FIXED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`partials` are d_weight's and d_bias's. `extent` is a group's channels and HxW, then a split's."""
    COMPUTE: tl.constexpr = per_element.dtype
    COLUMNS: tl.constexpr = LANES * len(SUBTILES)
    row, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    mean, rstd = load_vector(means, row, row >= 0, COMPUTE), load_vector(rstds, row, row >= 0, COMPUTE)
    split, grad_sum, grad_dot = own, tl.zeros((), COMPUTE), tl.zeros((), COMPUTE)
    if workspace is not None:
        known = nothing_known(workspace, splits, SLOTS)
    while split < splits:
        grad_sum, grad_dot = _measure(
            grad, x, weight, partials, mean, rstd, row, groups, split, extent, CHANNELS, LANES, SUBTILES
        )
        if workspace is None:
            split = splits
        else:
            split, known = exchange(workspace, known, row, splits, own, split, grad_sum, grad_dot)
    if workspace is not None:
        grad_sum, grad_dot = tl.sum(known[0].to(COMPUTE, bitcast=True)), tl.sum(known[1].to(COMPUTE, bitcast=True))
    if d_x is not None:
        first_channel, last_channel, start, stop = _bounds(own.to(INDEX), extent)
        for base in range(first_channel, last_channel, CHANNELS):
            channel = base + tl.arange(0, CHANNELS)[:, None].to(INDEX)
            present = channel < extent[0]
            weights = channel_weights(weight, row % groups, channel, present, COMPUTE)
            steps = tl.cdiv(stop - start, COLUMNS)
            for step in range(steps):
                # Backwards, since the end was read last.
                column = start + (steps - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)[None, :].to(INDEX)
                at, mask = (row, channel, column), present & (column < extent[1])
                h = tl.load(grad[0] + offsets(grad, at), mask, 0, eviction_policy="evict_first").to(COMPUTE) * weights
                if not FIXED:
                    values = tl.load(x[0] + offsets(x, at), mask, 0, eviction_policy="evict_first").to(COMPUTE)
                    h -= grad_sum * per_element
                    h -= (values - mean) * rstd * (grad_dot * per_element)
                result = convert(h * rstd, d_x[0].dtype.element_ty)
                tl.store(d_x[0] + offsets(d_x, at), result, mask, eviction_policy="evict_first")


def split_tile(count: int, itemsize: int) -> SplitTile:
    """For a group of `count` elements. The largest ones need more threads, since their splits are too few."""
    if count * itemsize > 2**22:
        return SplitTile(512, 2, 8)
    return SplitTile(128, 1, 8) if itemsize == 2 else SplitTile(256, 2, 2)


def split_group_gradients(
    plan: Plan,
    inputs: tuple[Any, ...],
    shape: GroupShape,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool,
    index: torch.dtype,
) -> None:
    """`inputs` are the kernel's up to `d_x`."""
    samples, groups, channels, spatial_size = shape
    device, x, d_x = plan.device, inputs[1].tensor, inputs[5]
    tile = split_tile(channels * spatial_size, x.dtype.itemsize)
    area, most = tile.threads * tile.vectors * x.vector, tile.most_splits(device, samples * groups)
    lanes = min(power_of_two(spatial_size), tile.threads * x.vector)
    columns = min(power_of_two(spatial_size), area)
    rows = area // columns
    # Channels are cut into chunks only if there is a split to spare for each channel.
    chunks = max(1, min(cdiv(spatial_size, columns * tile.steps), most // channels))
    length = columns * cdiv(spatial_size, columns * chunks)
    chunks = cdiv(spatial_size, length)
    span = rows * max(tile.steps * columns // length, cdiv(channels, rows * most))
    splits = chunks * cdiv(channels, span)

    outputs = [out for out in (d_weight, d_bias) if out]
    partials = allocate_partials(plan, samples * chunks, outputs)
    workspace = allocate_workspace(plan, x, samples * groups, splits) if d_x and not fixed_statistics else None
    extent = *shape.extent(x.vector), integer(span, x.vector if spatial_size == 1 else 1), integer(length, x.vector)
    plan.launch(
        split_group_backward,
        samples * groups * splits,
        *(
            *inputs,
            (d_weight and partials[0], d_bias and partials[-1]),
            workspace,
            integer(groups),
            integer(splits),
            extent,
        ),
        real(1 / (channels * spatial_size), compute_type(x.dtype)),
        *(
            rows,
            lanes,
            tuple(range(columns // lanes)),
            tile.slots(device),
            fixed_statistics,
            index,
        ),
        threads=tile.threads,
    )
    sum_partials(plan, partials, outputs)
