"""The indirect engine: a pointwise map in which some tensors are reached through indices.

A gather reads such a tensor and a scatter writes one. The map's dimensions fall on three axes: the columns and rows of
a tile, and a batch. They are chosen so that the indices are constant along one side of the tile where that can be, and
each is then read once for that whole side. An index out of bounds fails an assertion, and reaches no other memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import AxisLayouts, cdiv, index_type, locate, merge, operand, power_of_two
from ..core.dtypes import HALVES, convert
from ..core.language import compiled_with, jit, tl
from ..core.plan import (
    VECTOR_BYTES,
    Device,
    Number,
    Operand,
    Plan,
    ScalarArgument,
    Tensor,
    cached,
    contiguous_strides,
    integer,
)
from ..core.strides import broadcast_strides
from .scattered_writes import Neighbours, add, store, sum_piles


class Lookup(NamedTuple):
    """An index, which broadcasts to the map's shape, and the dimension that it selects along."""

    indices: Tensor
    size: int
    stride: int
    wraps: bool = False
    """Negative entries count from the end."""


class Indexed(NamedTuple):
    """An element lies at `strides` along the map's dimensions, plus a step for each lookup."""

    tensor: Tensor
    strides: Sequence[int]
    lookups: Sequence[Lookup]


class Offset(NamedTuple):
    """A source whose value is `start` plus the lookups' steps, or less 1 where an index is out of bounds."""

    start: Number
    lookups: Sequence[Lookup]


Source = Tensor | Indexed | Offset | ScalarArgument | Number

Axes = tuple[list[int], list[int], list[int]]
"""The dimensions of the batch, the rows and the columns, fastest first."""


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int
    banded: bool = False
    """All rows are visited for one tile's columns before the next, so that the cache holds that band of a table."""
    streams: bool = False
    """What is used once leaves the cache first."""


class _Access(NamedTuple):
    operand: Operand | tuple[ScalarArgument | Number]
    by_row: bool
    by_column: bool
    lookups: tuple[_Step, ...]


class _Step(NamedTuple):
    indices: _Access
    size: Number
    stride: Number | int
    wraps: bool


@jit
def _direct(access: tl.tuple, at: tl.tuple, live: tl.tuple) -> tl.tuple:
    """Offsets and their mask, with a side of 1 where the tensor does not vary."""
    offset, mask = locate(at[0], access.operand[1]) + tl.zeros((1, 1), at[0].dtype), tl.full((1, 1), 1, tl.int1)
    if access.by_row:
        offset, mask = offset + locate(at[1], access.operand[2]), mask & live[0]
    if access.by_column:
        offset, mask = offset + locate(at[2], access.operand[3]), mask & live[1]
    return offset, mask


@jit
def _looked_up(lookups: tl.tuple, at: tl.tuple, live: tl.tuple) -> tl.tuple:
    """What the indices add to the offsets, and where they are in bounds."""
    shift, valid = tl.zeros((1, 1), at[0].dtype), tl.full((1, 1), 1, tl.int1)
    for i in tl.static_range(len(lookups)):
        offset, mask = _direct(lookups[i].indices, at, live)
        index = tl.load(lookups[i].indices.operand[0] + offset, mask, 0).to(tl.int64)
        if lookups[i].wraps:
            index = tl.where(index < 0, index + lookups[i].size, index)
        inside = index.to(tl.uint64) < lookups[i].size.to(tl.uint64)
        shift, valid = shift + tl.where(inside, index.to(shift.dtype), 0) * lookups[i].stride, valid & inside
    return shift, valid


@jit
def _flat(tile: tl.tensor) -> tl.tensor:
    """Given scattered addresses in two dimensions, the compiler may deal a warp's threads down the rows."""
    return tl.reshape(tile, (tile.shape[0] * tile.shape[1],))


@jit
def _read(source: tl.tuple, found: tl.tuple, at: tl.tuple, live: tl.tuple, TILE: tl.tuple) -> tl.tensor:
    if source.operand[0].dtype.is_ptr():
        offset, mask = _direct(source, at, live)
        if len(source.lookups) == 0:
            value = tl.load(source.operand[0] + offset, mask, eviction_policy="evict_first" if TILE.streams else "")
        elif found[0].shape[1] == 1:
            value = tl.load(source.operand[0] + (offset + found[0]), mask)
        else:
            offset, mask = tl.broadcast(offset + found[0], mask)
            value = tl.reshape(tl.load(source.operand[0] + _flat(offset), _flat(mask)), offset.shape)
        if value.dtype.is_fp16() or value.dtype.is_bf16():
            value = value.to(tl.float32)
    else:
        value = tl.full((1, 1), source.operand[0], source.operand[0].dtype)
        if len(source.lookups) > 0:
            value = value + tl.where(found[1], found[0], -1)
    return value


@jit
def _assert_in_bounds(accesses: tl.tuple, found: tl.tuple) -> None:
    for i in tl.static_range(len(accesses)):
        if len(accesses[i].lookups) > 0:
            tl.device_assert(found[i][1], "index out of bounds")


@compiled_with(debug=True, sanitize_overflow=False)  # for the assertion
@jit
def indirect_map(
    outs: tl.tuple,
    sources: tl.tuple,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    neighbours: tl.tuple,
    TILE: tl.tuple,
    FUNCTION: tl.constexpr,
    WRITE: tl.constexpr,
    PILES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program, batch = tl.program_id(0).to(tl.uint32), tl.full((), 0, INDEX)
    if TILE.banded:
        down = tl.cdiv(rows, TILE.rows).to(tl.uint32)
        row_tile, column_tile = program % down, program // down
    else:
        across = tl.cdiv(columns, TILE.columns).to(tl.uint32)
        row_tile, column_tile = program // across, program % across
    if batches is not None:
        row_tile, batch = row_tile // batches.to(tl.uint32), (row_tile % batches.to(tl.uint32)).to(INDEX)
    row = row_tile.to(INDEX) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    column = column_tile.to(INDEX) * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    at, live = (batch, row, column), (row < rows, column < columns)

    read, written = [_looked_up(s.lookups, at, live) for s in sources], [_looked_up(o.lookups, at, live) for o in outs]
    values = ()  # type: tl.tuple
    for i in tl.static_range(len(sources)):
        values = values + (_read(sources[i], read[i], at, live, TILE),)
    results = FUNCTION(*values)
    for i in tl.static_range(len(outs)):
        base, offset = outs[i].operand[0], _direct(outs[i], at, live)[0]
        result, inside = results[i] if len(outs) > 1 else results, live[0] & live[1]
        result = tl.where(inside, result, result)  # Triton 3.6's interpreter cannot write a plain broadcast
        if len(outs[i].lookups) == 0:
            result = convert(result, base.dtype.element_ty)
            pointers = base + tl.broadcast_to(offset, result.shape)
            tl.store(pointers, result, inside, eviction_policy="evict_first" if TILE.streams else "")
        else:
            shift, mask = written[i][0], written[i][1] & live[1]
            if PILES:
                result, mask = sum_piles(shift, result, mask)
            offset, mask = tl.broadcast_to(offset + shift, result.shape), tl.broadcast_to(mask & live[0], result.shape)
            result = convert(result, base.dtype.element_ty)
            if neighbours.paired or shift.shape[1] > 1:
                offset, result, mask = _flat(offset), _flat(result), _flat(mask)
            WRITE(base, offset, result, mask, neighbours)
    # An assertion is a barrier too, so it comes last.
    _assert_in_bounds(sources, read)
    _assert_in_bounds(outs, written)


_SHARING_ROWS, _SHARED_COLUMNS = 8, 64
"""The least that fill a tile whose rows share their indices."""

_LONG = 4096
"""Columns from which a tile takes one row, as it does for a vector of any length."""


_SMALL_TILE = Tile(1, 256, 128)


@cached
def row_tile(columns: int, itemsize: int, band: int) -> Tile:
    """For an index to each row. `band` is the columns of a table that the cache can keep, or 0 if that is no use."""
    area = 128 * 4 * VECTOR_BYTES // max(itemsize, 2)  # four vectors a thread make up for the wait for the index
    if band:
        return Tile(max(1, area // 2 // band), band, 128, banded=True, streams=True)
    width = min(power_of_two(columns), area if columns >= 16 * area else area // 16)
    return Tile(min(area // width, 128 if width * itemsize >= VECTOR_BYTES else 512), width, 128)


@cached
def element_tile(columns: int, shared: bool, written: bool) -> Tile:
    """For an index to each element. Rows with `shared` indices repay a tall tile, which writes have less room for."""
    width = min(power_of_two(columns), 256 if shared or columns < _LONG else 512)
    return Tile((8 if written else 16) if shared else 512 // width, width, 128)


def _band(device: Device, table: Indexed, rows: int, columns: int) -> int:
    """A random row of a table that outgrows the cache comes from memory each time, unless it is taken in bands."""
    cache = device.multiprocessors * 100 * 1024  # each half of a large cache keeps its own copy
    entries, itemsize = math.prod([lookup.size for lookup in table.lookups]), table.tensor.dtype.itemsize
    if rows < 3 * entries or columns * itemsize % 32 or not 128 <= 2 * cache / entries < columns * itemsize:
        return 0
    return min(max(power_of_two(cache // entries + 1) // 2, 128), 1024) // itemsize


def map_indirect(
    plan: Plan,
    function: Any,
    shape: tuple[int, ...],
    outs: Sequence[Tensor | Indexed],
    sources: Sequence[Source],
    write: Any = store,
) -> None:
    """Launch `outs = function(*sources)` over `shape`, to which every plain tensor broadcasts.

    The function gets each source in its own dtype, or half precision in fp32. An `Indexed` output is written by
    `write`, one of the functions in `scattered_writes`.
    """
    items = *outs, *sources
    tensors = [_as_indexed(item, shape) for item in items if isinstance(item, (Tensor, Indexed))]
    lookups = [lookup for item in items if isinstance(item, (Indexed, Offset)) for lookup in item.lookups]
    # A small call waits for nothing but its launch, and its sizes often follow the data. So that they compile nothing,
    # it takes one tile on one axis, and its kernel knows no stride and no alignment.
    is_small = math.prod(shape) <= _SMALL_TILE.columns * plan.device.multiprocessors
    axes: Axes = [], [], list(reversed(range(len(shape))))
    whole_rows = shared = False
    if not is_small:
        indices = [broadcast_strides(lookup.indices, shape) for lookup in lookups]
        axes, whole_rows, shared = _axes(shape, [item.strides for item in tensors], indices)
    batches, rows, columns = [math.prod([shape[dim] for dim in axis]) for axis in axes]
    widest = max([item.tensor.vector for item in tensors])
    vector = min(columns & -columns, widest) if whole_rows or (columns % widest == 0 and not is_small) else 1
    access = _general_access if is_small else functools.partial(_access, axes=axes, vector=vector)

    target, table = tensors[0].tensor, next((item for item in tensors if item.lookups), None)
    if is_small:
        tile = _SMALL_TILE
    elif whole_rows:
        band = _band(plan.device, table, rows, columns) if table else 0
        tile = row_tile(columns, target.dtype.itemsize, band)
    else:
        tile = element_tile(columns if rows > 1 else _LONG, shared, table is tensors[0])

    across = batches * cdiv(columns, tile.columns)
    if not is_small:
        height = plan.device.coarsened(tile.rows, tile.columns, lambda side: across * cdiv(rows, side))
        tile = tile._replace(rows=height)
    targets = tuple([access(out, shape) for out in outs])
    paired = write is add and len(outs) == 1 and target.dtype in HALVES and target.aligned and not is_small
    paired = paired and not (whole_rows and _in_whole_pairs(tensors[0], shape, axes[2]))
    reach = max(math.prod(shape), sum([lookup.size * lookup.stride for lookup in lookups]))
    reached = *[item.tensor for item in tensors], *[lookup.indices for lookup in lookups]
    plan.launch(
        indirect_map,
        across * cdiv(rows, tile.rows),
        outs=targets,
        sources=tuple([access(source, shape) for source in sources]),
        batches=integer(batches) if axes[0] else None,
        rows=integer(rows),
        columns=integer(columns, vector),
        neighbours=Neighbours(paired, paired and target.span % 2 == 1, integer(target.span - 1)),
        TILE=tile,
        FUNCTION=function,
        WRITE=write,
        PILES=write is add and shared and not any([out.by_column for out in targets]),
        INDEX=torch.int64 if reach >= 2**30 else index_type(*reached),
        threads=tile.threads,
    )


def _as_indexed(item: Tensor | Indexed, shape: tuple[int, ...]) -> Indexed:
    return item if isinstance(item, Indexed) else Indexed(item, broadcast_strides(item, shape), ())


def _access(item: Source, shape: tuple[int, ...], axes: Axes, vector: int) -> _Access:
    if isinstance(item, ScalarArgument | Number):
        return _Access((item,), False, False, ())
    if isinstance(item, Offset):
        access, lookups = _Access((item.start,), False, False, ()), item.lookups
    else:
        tensor, strides, lookups = _as_indexed(item, shape)
        dims = [merge([(shape[dim], strides[dim]) for dim in axis]) or ((1, 0),) for axis in axes]
        by_row, by_column = [any([stride for _, stride in axis]) for axis in dims[1:]]
        access = _Access(operand(tensor, *dims, vector=min(vector, tensor.vector)), by_row, by_column, ())
        vector = min(vector, tensor.vector)
    steps = [
        _Step(_access(index, shape, axes, vector), integer(size), integer(step, vector) if step > 1 else step, wraps)
        for index, size, step, wraps in lookups
    ]
    return access._replace(lookups=tuple(steps))


def _general_access(item: Source, shape: tuple[int, ...]) -> _Access:
    if isinstance(item, (ScalarArgument, Number)):
        return _Access((item,), False, False, ())
    steps = [
        _Step(_general_access(one, shape), integer(size), integer(step), wraps)
        for one, size, step, wraps in (() if isinstance(item, Tensor) else item.lookups)
    ]
    if isinstance(item, Offset):
        return _Access((item.start,), False, False, tuple(steps))
    tensor, strides, _ = _as_indexed(item, shape)
    pointer = Tensor(tensor.slot, tensor.dtype, tensor.shape, tensor.strides, False, tensor.byte_offset)
    return _Access(Operand(pointer, *_general_layout(shape[1:], tuple(strides))), False, True, tuple(steps))


@cached
def _general_layout(inner: tuple[int, ...], strides: tuple[int, ...]) -> AxisLayouts:
    """`inner` has every size but the slowest dimension's."""
    pairs = zip(strides[::-1], inner[::-1], strict=False)
    layout = *[integer(step) for pair in pairs for step in pair], integer(strides[0] if strides else 0)
    return ((0,), (0,), tuple([step.kind for step in layout])), layout


def _in_whole_pairs(item: Indexed, shape: tuple[int, ...], columns: list[int]) -> bool:
    """Whether each row is contiguous, and starts and ends on an even offset."""
    fastest = columns[0]
    steps = [item.strides[dim] for dim, size in enumerate(shape) if size > 1 and dim != fastest]
    steps += [shape[fastest], *[lookup.stride for lookup in item.lookups]]
    return item.strides[fastest] == 1 and not any([step % 2 for step in steps])


def _axes(
    shape: tuple[int, ...], tensors: list[Sequence[int]], indices: list[Sequence[int]]
) -> tuple[Axes, bool, bool]:
    """From the strides: the axes, whether an index serves a whole row, and whether the rows share their indices."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    spanning = [strides for strides in tensors + indices if all([strides[dim] for dim in dims])]
    dims.sort(key=(spanning[0] if spanning else contiguous_strides(shape)).__getitem__)
    constant = [dim for dim in dims if not any([strides[dim] for strides in indices])]
    if row := list(itertools.takewhile(constant.__contains__, dims)):
        return ([], dims[len(row) :], row), True, False
    count = len(dims)
    while any([len(merge([(shape[dim], strides[dim]) for dim in dims[:count]])) > 1 for strides in tensors + indices]):
        count -= 1
    columns, others = dims[:count], dims[count:]
    sharing, width = [math.prod([shape[dim] for dim in axis]) for axis in (constant, columns)]
    if sharing >= _SHARING_ROWS and width >= _SHARED_COLUMNS:
        return ([dim for dim in others if dim not in constant], constant, columns), False, True
    return ([], others, columns), False, False
