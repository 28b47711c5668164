"""Backward pass of group and instance norm on groups too large for registers; group_backward.py has the formulas.

A split of a group is some of its channels, and a chunk of their spatial positions. It is read twice, once from cache.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...core.addressing import cdiv, lie_alike, offsets, power_of_two
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Tensor, integer, real
from ...engines.partial_sums import allocate_partials, sum_partials
from ...engines.rows import load_vector
from ...engines.split_rows import SplitTile, allocate_workspace, exchange, nothing_known
from .backward_inputs import BackwardInputs
from .groups import GroupExtent, GroupShape, channel_weights, pivot_of


class Partials(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None


class SplitGroupLayout(NamedTuple):
    """A tile as `split_group_backward` takes it."""

    channels: int
    lanes: int
    subtiles: tuple[int, ...]
    """A step takes these, of `lanes` columns each."""
    slots: int
    alike: bool
    """The gradients have the offsets of x."""


@jit
def _bounds(split: tl.tensor, extent: tl.tuple, split_extent: tl.tuple) -> tl.tuple:
    """The split's first and last channel, and its first and last column. The last ones are exclusive."""
    channels, spatial_size = extent
    span, length = split_extent
    chunks = tl.cdiv(spatial_size, length)
    channel, column = split // chunks * span, split % chunks * length
    return channel, tl.minimum(channel + span, channels), column, tl.minimum(column + length, spatial_size)


@jit
def _pointers(operand: tl.tuple, x: tl.tuple, at: tl.tuple, TILE: tl.tuple) -> tl.tensor:
    return operand[0] + (offsets(x, at) if TILE.alike else offsets(operand, at))


@jit
def _load_and_keep(inputs: tl.tuple, at: tl.tuple, mask: tl.tensor, TILE: tl.tuple) -> tl.tuple:
    """The gradient and x. The first reading asks the cache to keep what it loads for the second."""
    grad = tl.load(_pointers(inputs.grad, inputs.x, at, TILE), mask, 0, eviction_policy="evict_last")
    return grad, tl.load(inputs.x[0] + offsets(inputs.x, at), mask, 0, eviction_policy="evict_last")


@jit
def _measure(
    inputs: tl.tuple,
    partials: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    row: tl.tensor,
    groups: tl.tensor,
    split: tl.tensor,
    extent: tl.tuple,
    split_extent: tl.tuple,
    TILE: tl.tuple,
) -> tl.tuple:
    """Stores the split's G and S for each channel, and returns sum(weight * G) and sum(weight * S)."""
    COMPUTE: tl.constexpr = rstd.dtype
    first_channel, last_channel, start, stop = _bounds(split.to(row.dtype), extent, split_extent)
    channels, spatial_size = extent
    length = split_extent.spatial_size
    place = ((row // groups * tl.cdiv(spatial_size, length) + start // length) * groups + row % groups) * channels
    pivot = pivot_of(mean, rstd)
    grad_sums, grad_dots = tl.zeros((TILE.channels, 1), COMPUTE), tl.zeros((TILE.channels, 1), COMPUTE)
    for base in range(first_channel, last_channel, TILE.channels):
        channel = base + tl.arange(0, TILE.channels)[:, None].to(row.dtype)
        present = channel < channels
        weights = channel_weights(inputs.weight, row % groups, channel, present, COMPUTE)
        grad_sum = tl.zeros((TILE.channels, TILE.lanes), COMPUTE)
        grad_dot = tl.zeros((TILE.channels, TILE.lanes), COMPUTE)
        for first in range(start, stop, TILE.lanes * len(TILE.subtiles)):
            columns = [first + i * TILE.lanes + tl.arange(0, TILE.lanes)[None, :].to(row.dtype) for i in TILE.subtiles]
            loaded = [_load_and_keep(inputs, (row, channel, c), present & (c < spatial_size), TILE) for c in columns]
            for i in tl.static_range(len(TILE.subtiles)):
                g, values = loaded[i]
                grad_sum += g.to(COMPUTE)
                grad_dot += g.to(COMPUTE) * (values.to(COMPUTE) - pivot)
        channel_sum = tl.sum(grad_sum, 1, keep_dims=True)
        channel_dot = (tl.sum(grad_dot, 1, keep_dims=True) - (mean - pivot) * channel_sum) * rstd
        if partials.weight is not None:
            tl.store(partials.weight + place + channel, convert(channel_dot, partials.weight.dtype.element_ty), present)
        if partials.bias is not None:
            tl.store(partials.bias + place + channel, convert(channel_sum, partials.bias.dtype.element_ty), present)
        grad_sums += channel_sum * weights
        grad_dots += channel_dot * weights
    return tl.sum(grad_sums), tl.sum(grad_dots)


@jit
def split_group_backward(
    inputs: tl.tuple,
    d_x: tl.tuple,
    partials: tl.tuple,
    workspace: tl.tuple,
    groups: tl.tensor,
    splits: tl.tensor,
    extent: tl.tuple,
    split_extent: tl.tuple,
    per_element: tl.tensor,
    TILE: tl.tuple,
    FIXED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each split of each group. Without a `workspace`, it needs no sums but its own."""
    COMPUTE: tl.constexpr = per_element.dtype
    COLUMNS: tl.constexpr = TILE.lanes * len(TILE.subtiles)
    row, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    mean, rstd = load_vector(inputs.means, row, row >= 0, COMPUTE), load_vector(inputs.rstds, row, row >= 0, COMPUTE)
    split, grad_sum, grad_dot = own, tl.zeros((), COMPUTE), tl.zeros((), COMPUTE)
    if workspace is not None:
        known = nothing_known(workspace, splits, TILE.slots)
    while split < splits:
        grad_sum, grad_dot = _measure(inputs, partials, mean, rstd, row, groups, split, extent, split_extent, TILE)
        if workspace is None:
            split = splits
        else:
            split, known = exchange(workspace, known, row, splits, own, split, grad_sum, grad_dot)
    if workspace is not None:
        grad_sum, grad_dot = [tl.sum(words.to(COMPUTE, bitcast=True)) for words in known]
    if d_x is not None:
        first_channel, last_channel, start, stop = _bounds(own.to(INDEX), extent, split_extent)
        for base in range(first_channel, last_channel, TILE.channels):
            channel = base + tl.arange(0, TILE.channels)[:, None].to(INDEX)
            present = channel < extent.channels
            weights = channel_weights(inputs.weight, row % groups, channel, present, COMPUTE)
            mean_sum, mean_dot = grad_sum * per_element, grad_dot * per_element * rstd
            steps = tl.cdiv(stop - start, COLUMNS)
            for step in range(steps):
                # Backwards, since the end was read last.
                column = start + (steps - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)[None, :].to(INDEX)
                at, mask = (row, channel, column), present & (column < extent.spatial_size)
                g = tl.load(_pointers(inputs.grad, inputs.x, at, TILE), mask, eviction_policy="evict_first")
                h = g.to(COMPUTE) * weights
                if not FIXED:
                    values = tl.load(inputs.x[0] + offsets(inputs.x, at), mask, eviction_policy="evict_first")
                    h = h - mean_sum - (values.to(COMPUTE) - mean) * mean_dot
                result = convert(h * rstd, d_x[0].dtype.element_ty)
                tl.store(_pointers(d_x, inputs.x, at, TILE), result, mask, eviction_policy="evict_first")


def split_tile(count: int, itemsize: int) -> SplitTile:
    """For a group of `count` elements. The largest ones need more threads, since their splits are too few."""
    if count * itemsize > 2**22:
        return SplitTile(512, 2, 8)
    if itemsize == 2 and count >= 2**18:
        return SplitTile(256 if count >= 2**20 else 128, 4, 4)
    return SplitTile(128, 1, 8) if itemsize == 2 else SplitTile(256, 2, 2)


def split_group_gradients(
    plan: Plan,
    inputs: BackwardInputs,
    shape: GroupShape,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool,
    index: torch.dtype,
) -> None:
    samples, groups, channels, spatial_size = shape
    device, x = plan.device, inputs.x.tensor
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
    target = shape.operand(d_x) if d_x else None
    alike = lie_alike(inputs.x, inputs.grad, target)
    plan.launch(
        split_group_backward,
        samples * groups * splits,
        inputs=inputs,
        d_x=target,
        partials=Partials(weight=d_weight and partials[0], bias=d_bias and partials[-1]),
        workspace=workspace,
        groups=integer(groups),
        splits=integer(splits),
        extent=shape.extent(x.vector),
        split_extent=GroupExtent(integer(span, x.vector if spatial_size == 1 else 1), integer(length, x.vector)),
        per_element=real(1 / (channels * spatial_size), compute_type(x.dtype)),
        TILE=SplitGroupLayout(rows, lanes, tuple(range(columns // lanes)), tile.slots(device), alike),
        FIXED=fixed_statistics,
        INDEX=index,
        threads=tile.threads,
    )
    sum_partials(plan, partials, outputs)
