"""Backward pass of group and instance norm on groups too large for registers; group_backward.py has the formulas.

A piece of a group is some of its channels, and a stretch of their planes. It is read twice, once from cache.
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
def _bounds(piece: tl.tensor, extent: tl.tuple) -> tl.tuple:
    """The piece's first and last channel, and its first and last column. The last ones are exclusive."""
    channels, size, span, length = extent
    stretches = tl.cdiv(size, length)
    channel, column = piece // stretches * span, piece % stretches * length
    return channel, tl.minimum(channel + span, channels), column, tl.minimum(column + length, size)


@jit
def _measure(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    shares: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    row: tl.tensor,
    groups: tl.tensor,
    piece: tl.tensor,
    extent: tl.tuple,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    PARTS: tl.tuple,
) -> tl.tuple:
    """Stores the piece's G and S for each channel, and returns sum(weight * G) and sum(weight * S)."""
    COMPUTE: tl.constexpr = rstd.dtype
    first_channel, last_channel, start, stop = _bounds(piece.to(row.dtype), extent)
    channels, size, _, length = extent
    share = ((row // groups * tl.cdiv(size, length) + start // length) * groups + row % groups) * channels
    pivot = pivot_of(mean, rstd)
    levels, slopes = tl.zeros((CHANNELS, 1), COMPUTE), tl.zeros((CHANNELS, 1), COMPUTE)
    for base in range(first_channel, last_channel, CHANNELS):
        channel = base + tl.arange(0, CHANNELS)[:, None].to(row.dtype)
        present = channel < channels
        weights = channel_weights(weight, row % groups, channel, present, COMPUTE)
        level, slope = tl.zeros((CHANNELS, LANES), COMPUTE), tl.zeros((CHANNELS, LANES), COMPUTE)
        for first in range(start, stop, LANES * len(PARTS)):
            columns = [first + i * LANES + tl.arange(0, LANES)[None, :].to(row.dtype) for i in PARTS]
            g = [
                tl.load(
                    grad[0] + offsets(grad, (row, channel, c)), present & (c < size), 0, eviction_policy="evict_last"
                )
                for c in columns
            ]
            values = [
                tl.load(x[0] + offsets(x, (row, channel, c)), present & (c < size), 0, eviction_policy="evict_last")
                for c in columns
            ]
            for i in tl.static_range(len(PARTS)):
                level += g[i].to(COMPUTE)
                slope += g[i].to(COMPUTE) * (values[i].to(COMPUTE) - pivot)
        plane_level = tl.sum(level, 1, keep_dims=True)
        plane_slope = (tl.sum(slope, 1, keep_dims=True) - (mean - pivot) * plane_level) * rstd
        if shares[0] is not None:
            tl.store(shares[0] + share + channel, convert(plane_slope, shares[0].dtype.element_ty), present)
        if shares[1] is not None:
            tl.store(shares[1] + share + channel, convert(plane_level, shares[1].dtype.element_ty), present)
        levels += plane_level * weights
        slopes += plane_slope * weights
    return tl.sum(levels), tl.sum(slopes)


@jit
def split_group_backward(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    d_x: tl.tuple,
    shares: tl.tuple,
    board: tl.tuple,
    groups: tl.tensor,
    pieces: tl.tensor,
    extent: tl.tuple,
    per_element: tl.tensor,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    PARTS: tl.tuple,
    SLOTS: tl.constexpr,
    FIXED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`shares` are the weight's and the bias's. `extent` is a group's channels and plane size, then a piece's."""
    COMPUTE: tl.constexpr = per_element.dtype
    COLUMNS: tl.constexpr = LANES * len(PARTS)
    row, own = (tl.program_id(0) // pieces).to(INDEX), tl.program_id(0) % pieces
    mean, rstd = load_vector(means, row, row >= 0, COMPUTE), load_vector(rstds, row, row >= 0, COMPUTE)
    piece, level, slope = own, tl.zeros((), COMPUTE), tl.zeros((), COMPUTE)
    if board is not None:
        known = nothing_known(board, pieces, SLOTS)
    while piece < pieces:
        level, slope = _measure(grad, x, weight, shares, mean, rstd, row, groups, piece, extent, CHANNELS, LANES, PARTS)
        if board is None:
            piece = pieces
        else:
            piece, known = exchange(board, known, row, pieces, own, piece, level, slope)
    if board is not None:
        level, slope = tl.sum(known[0].to(COMPUTE, bitcast=True)), tl.sum(known[1].to(COMPUTE, bitcast=True))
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
                    h -= level * per_element
                    h -= (values - mean) * rstd * (slope * per_element)
                result = convert(h * rstd, d_x[0].dtype.element_ty)
                tl.store(d_x[0] + offsets(d_x, at), result, mask, eviction_policy="evict_first")


def split_tile(count: int, itemsize: int) -> SplitTile:
    """For a group of `count` elements. The largest ones need more threads, since their pieces are too few."""
    if count * itemsize > 2**22:
        return SplitTile(512, 2, 8)
    return SplitTile(128, 1, 8) if itemsize == 2 else SplitTile(256, 2, 2)


def split_group_gradients(
    plan: Plan,
    inputs: tuple[Any, ...],
    planes: GroupShape,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool,
    index: torch.dtype,
) -> None:
    """`inputs` are the kernel's up to `d_x`."""
    samples, groups, channels, size = planes
    device, x, d_x = plan.device, inputs[1].tensor, inputs[5]
    tile = split_tile(channels * size, x.dtype.itemsize)
    area, most = tile.threads * tile.vectors * x.vector, tile.most_splits(device, samples * groups)
    lanes = min(power_of_two(size), tile.threads * x.vector)
    columns = min(power_of_two(size), area)
    rows = area // columns
    # GroupShape are cut only if there is a piece to spare for each channel.
    stretches = max(1, min(cdiv(size, columns * tile.steps), most // channels))
    length = columns * cdiv(size, columns * stretches)
    stretches = cdiv(size, length)
    span = rows * max(tile.steps * columns // length, cdiv(channels, rows * most))
    pieces = stretches * cdiv(channels, span)

    outputs = [out for out in (d_weight, d_bias) if out]
    shares = allocate_partials(plan, samples * stretches, outputs)
    board = allocate_workspace(plan, x, samples * groups, pieces) if d_x and not fixed_statistics else None
    extent = *planes.extent(x.vector), integer(span, x.vector if size == 1 else 1), integer(length, x.vector)
    plan.launch(
        split_group_backward,
        samples * groups * pieces,
        *(*inputs, (d_weight and shares[0], d_bias and shares[-1]), board, integer(groups), integer(pieces), extent),
        real(1 / (channels * size), compute_type(x.dtype)),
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
    sum_partials(plan, shares, outputs)
