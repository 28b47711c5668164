"""How a group's dimensions fall on the engine's axes, and the loops that finish its partial results."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ..ops.core.addressing import Dims, cdiv, merge, power_of_two
from ..ops.core.dtypes import HALVES
from ..ops.core.plan import Device, contiguous_strides
from ..ops.engines import fused, pointwise
from ..ops.engines.fused import Reduction
from ..ops.engines.rows import RowTile
from . import scalars
from .access import Access, strided
from .grouping import Group, Space
from .ir import Buffer, Expression, Loop, Value, apply, load, number
from .program import Program, bytes_read

BATCH, ROW, COLUMN = range(3)

FEWEST_ROWS = 128
"""For a sample to get programs of its own."""


class Tiling(NamedTuple):
    space: Space | None
    """None for a map whose accesses have no dimensions in common, which runs in the loops' own order."""
    axes: tuple[list[int], ...]
    """The dimensions of each, fastest first."""
    counts: tuple[int, ...]
    tile: RowTile | None
    """None for a map on a single row."""
    splits: int = 1
    fast: int = COLUMN

    def layout(self, access: Access) -> tuple[Dims, ...]:
        if self.space is None:
            return (), (), access.dims
        sizes, strides = self.space.sizes, self.space.strides(access)
        return tuple([merge([(sizes[dim], strides[dim]) for dim in axis]) for axis in self.axes])

    @property
    def form(self) -> str:
        return "row" if self.space and self.space.across else "column" if self.space and self.space.down else "map"


def tiling_of(group: Group, device: Device) -> Tiling:
    space = group.space()
    if space is None:
        return Tiling(None, (), (1, 1, group.count), None)
    traffic: Counter[Access] = Counter()
    for (_, access), size in {(part.data, at): bytes_read(part, at) for part, at in _in_memory(group)}.items():
        traffic[access] += size
    leading = space.strides(max(traffic, key=lambda access: (access.distinct, traffic[access])))
    order = sorted(range(len(space.sizes)), key=lambda dim: leading[dim] or math.inf)
    if not space.across and not space.down:
        return _map_tiling(group, space, order, [access for access in traffic if not access.broadcasts])
    if not space.across:
        space = _by_sample(group, space)
    columns = [dim for dim in order if (dim in space.across if space.across else dim not in space.down)]
    rows = [dim for dim in order if (dim in space.down if space.down else dim not in space.across)]
    axes = [dim for dim in order if dim not in rows + columns], rows, columns
    batches, height, width = counts = tuple(map(space.count, axes))
    fast = COLUMN if order[0] in columns else ROW
    large = [size for access, size in traffic.items() if access.distinct == group.count]
    sources = {(part.data, at): part.dtype for part, at in group.loads if part.data not in group.producers}
    streamed = [dtype for (_, at), dtype in sources.items() if not space.down <= space.broadcast(at)]
    read = sum([dtype.itemsize for (_, at), dtype in sources.items() if not at.broadcasts])
    if space.across:
        tile = fused.row_tile(width, fast == COLUMN, bool(space.down) or sum(large) > 16 * group.count)
    else:
        run = merge([(space.sizes[dim], leading[dim]) for dim in axes[fast]])[0][0]
        tile = fused.column_tile(height, width, run, fast == COLUMN, read)
    if not space.down:
        return Tiling(space, axes, counts, tile, min(cdiv(height, tile.rows), device.max_programs), fast)
    # Prefetching single elements is slow, and a source that is broadcast along part of the fast axis comes that way.
    steps = [space.strides(at) for _, at in sources if not space.down <= space.broadcast(at)]
    if any([own[axes[fast][0]] != 1 and any([own[dim] for dim in axes[fast]]) for own in steps]):
        read = 0
    chain = 32 if any([dtype in HALVES for dtype in streamed]) else 2
    tile, splits = fused.dealt(device, tile, height, batches * cdiv(width, tile.columns), read, chain)
    return Tiling(space, axes, counts, tile, splits, fast)


def _by_sample(group: Group, space: Space) -> Space:
    """With the samples among the columns, a value for each sample and channel is read once, and not on every row."""
    small = [at for part, at in group.loads if not part.arguments and at.distinct * FEWEST_ROWS <= group.count]
    down = space.down.intersection(*[dims for at in small if (dims := space.broadcast(at) & space.down)])
    return space._replace(down=down) if space.count(down) >= FEWEST_ROWS else space


def _in_memory(group: Group) -> list[tuple[Expression, Access]]:
    return [*group.loads, *[(loop.target, group.target(loop)) for loop in group.accesses]]


def _map_tiling(group: Group, space: Space, order: list[int], whole: list[Access]) -> Tiling:
    """Tiles let an index be read once for a row, and each tensor along its own fast dimension."""
    indices = {
        own[part]
        for own in group.accesses.values()
        for looked_up in own
        for index in (looked_up.arguments if looked_up.lookups else ())
        for part in index.walk()
        if part.access
    }
    cut = next((i for i, dim in enumerate(order) if any([space.strides(at)[dim] for at in indices])), 0)
    axes: tuple[list[int], ...]
    if cut:
        columns = min(256, power_of_two(space.count(order[:cut])))
        axes, tile = ([], order[cut:], order[:cut]), RowTile(1024 // columns, columns, 128)
    elif order and (found := pointwise.tile_axes(space.sizes, order, _led(space, order, whole))):
        square = pointwise.square_tile(
            space.count(found[ROW]), space.count(found[COLUMN]), group.count >= pointwise.LARGE
        )
        axes, tile = tuple(found), RowTile(*square)
    else:
        return Tiling(space, ([], [], order), (1, 1, group.count), None)
    counts = tuple(map(space.count, axes))
    return Tiling(space, axes, counts, tile, cdiv(counts[ROW], tile.rows))


def _led(space: Space, order: list[int], whole: list[Access]) -> list[list[int]]:
    return sorted(map(space.strides, whole), key=lambda strides: strides[order[0]])


def finish(group: Group, tiling: Tiling, program: Program) -> None:
    """Give each reduction down the rows its partial results, and add the loops that reduce those to its target."""
    assert tiling.space
    space, batch, columns = tiling.space, tiling.axes[BATCH][::-1], tiling.axes[COLUMN][::-1]
    shape = *[space.sizes[dim] for dim in batch], tiling.splits, *[space.sizes[dim] for dim in columns]
    for loop in group.accesses:
        loop.after = [buffer for buffer in loop.after if buffer not in group.producers]
        if loop.reduction is not None and not loop.in_registers:
            strides = space.strides(group.target(loop))
            _finish(loop, shape, [*[strides[dim] for dim in batch], 0, *[strides[dim] for dim in columns]], program)


def _finish(loop: Loop, shape: tuple[int, ...], placed: list[int], program: Program) -> None:
    """`placed` has the target's stride along each dimension of the partial results."""
    assert loop.reduction is not None
    targets, dtype, dense = loop.writes, loop.target.dtype, contiguous_strides(shape)
    program.node, dims = targets[0].origin, [dim for dim, stride in enumerate(placed) if not stride]
    loop.partials = tuple([Buffer(dtype, shape, dense) for _ in range(3 if loop.spread else 1)])
    parts = [load(buffer, strided(shape, dense)) for buffer in loop.partials]
    if loop.spread:
        count, means, squares = parts
        total = program.reduced(Value(apply(scalars.times, dtype, count, means), shape), dims, Reduction.SUM, True)
        size = number(loop.count // total.numel, dtype)
        mean = Value(apply(scalars.over, dtype, total.expression, size), total.shape)
        apart = apply(scalars.minus, dtype, means, program.broadcast(mean, shape))
        between = apply(scalars.times, dtype, apply(scalars.times, dtype, count, apart), apart)
        spread = Value(apply(scalars.plus, dtype, squares, between), shape)
        results = [mean, program.reduced(spread, dims, Reduction.SUM, True)]
    else:
        results = [program.reduced(Value(parts[0], shape), dims, loop.reduction, True)]
    for target, result in zip(targets, results, strict=True):
        program.loop(result.expression, load(target, strided(result.shape, placed)), result.numel)
