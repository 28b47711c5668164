"""How group norm and instance norm see a tensor: as groups of channels, each of `spatial_size` (HxW) elements."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.addressing import cdiv, dims_of, merge, offsets, operand, power_of_two, vector_within
from ...core.language import jit, tl
from ...core.plan import VECTOR_BYTES, Number, Operand, Tensor, cached, integer


@jit
def tile_indices(first: tl.tensor, TILE: tl.tuple) -> tl.tuple:
    """The groups, the channels, and the columns of each subtile. A channel is cut up as a row is in engines/rows.py."""
    group = first + tl.arange(0, TILE.groups)[:, None, None]
    channel = tl.arange(0, TILE.channels)[None, :, None].to(first.dtype)
    columns = [i * TILE.columns + tl.arange(0, TILE.columns)[None, None, :].to(first.dtype) for i in TILE.subtiles]
    return group, channel, columns


@jit
def subtile_masks(present: tl.tensor, columns: tl.tuple, spatial_size: tl.tensor, SUBTILES: tl.tuple) -> tl.tuple:
    """Only the last subtile can pass the end of the channel."""
    return [present & (columns[i] < spatial_size) if i == len(SUBTILES) - 1 else present for i in SUBTILES]


@jit
def spatial_sum(values: tl.tuple) -> tl.tensor:
    total = values[0]
    for i in tl.static_range(1, len(values)):
        total += values[i]
    return tl.sum(total, 2, keep_dims=True)


@jit
def pivot_of(mean: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """What to subtract from x before a long sum. A small mean would be rounded alike each time, and that adds up."""
    return tl.where(tl.abs(mean) * rstd < 0.25, 0, mean)


@jit
def channel_weights(
    weight: tl.tuple, group: tl.tensor, channel: tl.tensor, present: tl.tensor, COMPUTE: tl.constexpr
) -> tl.tensor:
    if weight is None:
        return 1
    else:
        return tl.load(weight[0] + offsets(weight, (group, channel)), present, 0).to(COMPUTE)


class GroupExtent(NamedTuple):
    """A group, or one split of it, as a kernel takes its sizes."""

    channels: Number
    spatial_size: Number


class GroupShape(NamedTuple):
    """Statistics are taken over each group of each sample. Instance norm has one sample, and one channel a group."""

    samples: int
    groups: int
    channels: int
    """In each group."""
    spatial_size: int

    def grouped(self, tensor: Tensor) -> Tensor:
        """(samples, channels, ...) as (samples, groups, channels, ...)."""
        sample, channel, *rest = tensor.strides
        shape = self.samples, self.groups, self.channels, *tensor.shape[2:]
        return tensor.view(shape, (sample, channel * self.channels, channel, *rest))

    def operand(self, tensor: Tensor) -> Operand:
        """With an axis each for the groups of all samples, the channels of a group, and the spatial dimensions."""
        tensor = self.grouped(tensor)
        axes = dims_of(tensor, 0, 2), dims_of(tensor, 2, 3), dims_of(tensor, 3)
        return operand(tensor, *axes, vector=vector_within(self.spatial_size, tensor.vector))

    def parameter(self, tensor: Tensor | None) -> Operand | None:
        """A value for each channel, by the groups of all samples and by the channels of a group."""
        if tensor is None:
            return None
        (stride,) = tensor.strides
        groups = merge([(self.groups, self.channels * stride), (self.samples, 0)])
        return operand(tensor, groups, merge([(self.channels, stride)]) or ((1, 0),))

    def extent(self, vector: int) -> GroupExtent:
        return GroupExtent(
            integer(self.channels, vector if self.spatial_size == 1 else 1),
            integer(self.spatial_size, vector_within(self.spatial_size, vector)),
        )


def group_shape(x: Tensor, groups: int) -> GroupShape:
    return GroupShape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


class GroupLayout(NamedTuple):
    """A tile as a kernel takes it."""

    groups: int
    channels: int
    columns: int
    subtiles: tuple[int, ...]


class GroupTile(NamedTuple):
    groups: int
    channels: int
    columns: int
    threads: int
    subtiles: int = 1

    @cached
    def constants(self) -> GroupLayout:
        return GroupLayout(self.groups, self.channels, self.columns, tuple(range(self.subtiles)))


@cached
def group_tile(channels: int, spatial_size: int, itemsize: int, operands: int) -> GroupTile | None:
    """None if a group of that many tensors does not fit in registers."""
    channels, columns, vector = power_of_two(channels), power_of_two(spatial_size), VECTOR_BYTES // itemsize
    elements = channels * columns
    if elements * operands * itemsize > 65536:
        return None
    load = vector_within(spatial_size, vector) if spatial_size % vector_within(spatial_size, vector) == 0 else 1
    if spatial_size > 16 and (load < vector or (spatial_size < columns * 7 // 8 and spatial_size > 16 * vector)):
        return _subtiled(channels, spatial_size, load, operands)
    if itemsize == 2 and channels >= 4 and 512 <= columns <= 1024:
        # In subtiles a channel takes at most a warp, so its sums need no barrier.
        threads, lanes = min(512, max(128, elements * operands // 64)), columns * operands // 8
        return GroupTile(1, channels, lanes, threads, cdiv(spatial_size, lanes))
    # Channels narrower than a warp's load, and odd ones, are read in short loads that take more registers.
    per_thread = 4 * vector // operands if columns >= 32 * vector and spatial_size % vector == 0 else vector
    threads = min(512, max(32 if per_thread > vector or spatial_size % vector else 128, elements // per_thread))
    return GroupTile(max(1, threads * per_thread // elements), channels, columns, threads)


def _subtiled(channels: int, spatial_size: int, load: int, operands: int) -> GroupTile | None:
    """Subtiles leave few lanes idle, and keep each channel to few threads, between which sums are slow."""
    cuts = 8 if load == 1 and (spatial_size > 64 or (spatial_size > 32 and channels <= 8)) else 4
    columns = power_of_two(spatial_size) // cuts
    lanes = channels * columns // load
    if lanes > (1024 if load > 1 else 2048 // operands):
        return None
    threads = min(512, max(128, min(lanes, max(256, channels * columns * cuts // 32))))
    return GroupTile(max(1, 128 // lanes), channels, columns, threads, cdiv(spatial_size, columns))
