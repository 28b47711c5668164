"""Sums of the rows that indices send to the same place, in an order that does not depend on timing.

The places are sorted, which makes each one's rows a segment. The sorted list is cut into equal chunks, so that a place
with thousands of rows costs no more than any other. A first launch walks the chunks and finishes the segments that lie
within one. A second joins the partial sums of those that cross a chunk's end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import cdiv, dims_of, index_type, locate, operand, power_of_two
from ..core.dtypes import compute_type, convert, divide
from ..core.language import jit, tl
from ..core.plan import Number, Operand, Plan, Tensor, cached, contiguous_strides, integer
from .indirect import Lookup, Offset, map_indirect
from .pointwise import identity
from .reduction import scratch_limit

_RANKED = 8192
"""Up to so many keys, comparing every pair takes one short launch where a radix sort takes several."""


class Sorted(NamedTuple):
    keys: Tensor
    order: Tensor
    """The row that each key came from."""
    size: Number
    lowest: Number
    """The key of the target's first row. Keys use their dtype's whole range, since a narrow one sorts sooner."""
    skipped: Number


class ChunkTile(NamedTuple):
    chunks: int
    columns: int
    unrolled: int
    """Rows of a chunk that are loaded together."""
    length: int
    """Rows in a chunk, unless the device is idle or the partial sums outgrow the scratch memory."""
    threads: int


@jit
def rank_keys(
    keys: tl.tensor, ordered: tl.tensor, order: tl.tensor, count: tl.tensor, OWN: tl.constexpr, OTHERS: tl.constexpr
) -> None:
    """A stable sort: each key goes after all that are less, and after the equal ones before it."""
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)[:, None]
    key, ahead = tl.load(keys + own, own < count), tl.zeros((OWN, OTHERS), tl.int32)
    for first in range(0, count, OTHERS):
        other = first + tl.arange(0, OTHERS)[None, :]
        rival = tl.load(keys + other, other < count)
        ahead += ((other < count) & ((rival < key) | ((rival == key) & (other < own)))).to(tl.int32)
    rank = tl.sum(ahead, 1, keep_dims=True)
    tl.store(ordered + rank, key, own < count)
    tl.store(order + rank, own, own < count)


@jit
def _place(places: tl.tuple, at: tl.tensor) -> tl.tensor:
    """The target's row for a sorted position, or -1 for none."""
    live = (at >= 0) & (at < places.size)
    place = tl.load(places.keys + at, live).to(at.dtype) - places.lowest.to(at.dtype)
    return tl.where(live & (place != places.skipped), place, -1)


@jit
def _pointers(tensor: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tensor[0] + (locate(row, tensor[1]) + locate(column, tensor[2]))


@jit
def sum_chunks(
    target: tl.tuple,
    source: tl.tuple,
    places: tl.tuple,
    partials: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    TILE: tl.tuple,
    ONTO: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each chunk has two partial sums: of a segment that began before it, and of one that begins in it and goes on."""
    COMPUTE: tl.constexpr = partials.dtype.element_ty
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(width, TILE.columns)
    column = program % across * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    chunk = program // across * TILE.chunks + tl.arange(0, TILE.chunks)[:, None]
    start, inside = chunk * length, column < width
    total, count = tl.zeros((TILE.chunks, TILE.columns), COMPUTE), tl.zeros((TILE.chunks, 1), tl.int32)
    inherited = _place(places, start - 1)
    for step in range(0, length, TILE.unrolled):
        # No load may pass a store, so all of a step's come first.
        found, picked, rows, olds = (), (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple, tl.tuple
        for i in tl.static_range(TILE.unrolled + 1):
            found = found + (_place(places, start + step + i),)
        for i in tl.static_range(TILE.unrolled):
            picked = picked + (tl.load(places.order + (start + step + i), start + step + i < places.size).to(INDEX),)
        for i in tl.static_range(TILE.unrolled):
            rows = rows + (tl.load(_pointers(source, picked[i], column), (found[i] >= 0) & inside, 0),)
            if ONTO:
                ends = (found[i] >= 0) & (found[i] != found[i + 1])
                olds = olds + (tl.load(_pointers(target, found[i], column), ends & inside),)
        for i in tl.static_range(TILE.unrolled):
            total, count = total + rows[i].to(COMPUTE), count + 1
            ends, live = found[i] != found[i + 1], found[i] >= 0
            whole = ends & (found[i] != inherited)
            result = total if counts is None else divide(total, count)
            if ONTO:
                result += olds[i].to(COMPUTE)
            result = convert(result, target[0].dtype.element_ty)
            tl.store(_pointers(target, found[i], column), result, (live & whole) & inside)
            partial = live & ~whole & (ends | (step + i == length - 1))
            slot = 2 * chunk + (found[i] != inherited).to(INDEX)
            tl.store(partials + (slot * width + column), total, partial & inside)
            if counts is not None:
                tl.store(counts + slot, count, partial & (program % across == 0))
            total, count = tl.where(ends, 0, total), tl.where(ends, 0, count)


@jit
def join_chunks(
    target: tl.tuple,
    places: tl.tuple,
    partials: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONTO: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The chunk in which a segment begins collects it."""
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(width, COLUMNS)
    column, own = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :], program // across
    start, inside = own * length, column < width
    place, after, before = _place(places, start + length - 1), _place(places, start + length), _place(places, start - 1)
    if (place >= 0) & (place == after) & (place != before):
        end = own + 1
        while after == place:
            end += tl.sum((_place(places, (end + tl.arange(0, 4 * CHUNKS)) * length) == place).to(INDEX))
            after = _place(places, end * length)
        totals, tallies = tl.zeros((CHUNKS, COLUMNS), partials.dtype.element_ty), tl.zeros((CHUNKS, 1), tl.int32)
        for first in range(own, end, CHUNKS):
            chunk = first + tl.arange(0, CHUNKS)[:, None].to(INDEX)
            member = chunk < end
            slot = 2 * chunk + (chunk == own).to(INDEX)
            totals += tl.load(partials + (slot * width + column), member & inside, 0)
            if counts is not None:
                tallies += tl.load(counts + slot, member, 0)
        total, pointers = tl.sum(totals, 0, keep_dims=True), _pointers(target, place, column)
        if counts is not None:
            total = divide(total, tl.sum(tallies))
        if ONTO:
            total += tl.load(pointers, inside).to(total.dtype)
        tl.store(pointers, convert(total, target[0].dtype.element_ty), inside)


@cached
def chunk_tile(width: int, vector: int) -> ChunkTile:
    """A warp to a program, so that even a few thousand rows spread over the device."""
    vector = min(vector, 4)
    columns = min(power_of_two(width), 32 * vector)
    return ChunkTile(32 * min(vector, columns) // columns, columns, 8, 32, 32)


def sum_segments(
    plan: Plan,
    target: Tensor,
    source: Tensor,
    lookups: Sequence[Lookup],
    rank: int,
    *,
    onto: bool,
    mean: bool = False,
    skipped: int = -1,
) -> None:
    """Give each row of `target` the sum or `mean` of the source's rows that the lookups send there, if there are any.

    The first `rank` dimensions of `source` number its rows, and the lookups select along the target's first ones. The
    result goes `onto` what is there, or in its place. The target's row `skipped` is left alone.
    """
    shape, row_shape = source.shape[:rank], source.shape[rank:]
    count, width, compute = math.prod(shape), math.prod(row_shape), compute_type(target.dtype)
    places = _sorted(plan, shape, lookups, skipped)
    vector = min(width & -width, target.vector)
    tile = chunk_tile(width, target.vector)
    length, across = tile.length, cdiv(width, tile.columns)
    while length > tile.unrolled and cdiv(count, length * tile.chunks) * across < 2 * plan.device.multiprocessors:
        length //= 2
    while length < count and 2 * cdiv(count, length) * width * compute.itemsize > scratch_limit(source):
        length *= 2
    chunks = cdiv(count, length)
    partials = plan.allocate(compute, (2 * chunks, width))
    common: dict[str, Any] = dict(
        target=_as_rows(target, len(lookups), vector),
        places=places,
        partials=partials,
        counts=plan.allocate(torch.int32, (2 * chunks,)) if mean else None,
        length=integer(length),
        width=integer(width, vector),
        ONTO=onto,
        INDEX=index_type(target, source, partials),
    )
    programs = cdiv(chunks, tile.chunks) * across
    plan.launch(sum_chunks, programs, source=_as_rows(source, rank, vector), TILE=tile, threads=tile.threads, **common)
    if chunks > 1:
        columns = 64 if width > 4 else 4
        programs = (chunks - 1) * cdiv(width, columns)
        plan.launch(join_chunks, programs, CHUNKS=64, COLUMNS=columns, threads=max(32, 2 * columns), **common)


def _as_rows(tensor: Tensor, rank: int, vector: int) -> Operand:
    return operand(tensor, dims_of(tensor, 0, rank), dims_of(tensor, rank), vector=vector)


def _sorted(plan: Plan, shape: tuple[int, ...], lookups: Sequence[Lookup], skipped: int) -> Sorted:
    sizes, count = tuple([lookup.size for lookup in lookups]), math.prod(shape)
    bits = 16 if count > _RANKED and math.prod(sizes) < 2**16 else 32 if math.prod(sizes) < 2**31 else 64
    dtype, lowest = getattr(torch, f"int{bits}"), integer(1 - 2**15 if bits == 16 else 0)
    keys = plan.allocate(dtype, shape)
    numbering = [lookup._replace(stride=step) for lookup, step in zip(lookups, contiguous_strides(sizes), strict=True)]
    map_indirect(plan, identity, shape, [keys], [Offset(lowest, numbering)])
    keys = keys.view((count,), (1,))
    layouts = [(dtype, (count,), None), (torch.int64, (count,), None)]
    if count > _RANKED:
        ordered, order = plan.call(torch.ops.aten.sort.stable, keys, stable=True, results=layouts)
    else:
        ordered, order = [plan.allocate(*layout) for layout in layouts]
        plan.launch(rank_keys, cdiv(count, 8), keys, ordered, order, integer(count), OWN=8, OTHERS=512)
    return Sorted(ordered, order, integer(count), lowest, integer(skipped))
