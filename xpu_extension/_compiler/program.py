"""The steps of a graph as they are being written, and the few ways to add one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ..ops.core.dtypes import compute_type
from ..ops.core.plan import contiguous_strides
from ..ops.engines.fused import MAX_WIDTH, Reduction
from . import scalars
from .access import Access, common_sizes, compose, in_order, ranked, strided, strides_of
from .ir import Buffer, Expression, Extern, Kind, Loop, Step, Value, View, apply, cast, load, number

MOST_LOADS_IN_A_CONCATENATION = 12
"""In one loop every element takes the instructions of all pieces. A loop for each piece may take a launch each."""


class Concatenation(NamedTuple):
    pieces: Sequence[Value]
    dim: int
    shape: tuple[int, ...]


def loads_of(expression: Expression) -> list[Expression]:
    return [part for part in expression.walk() if part.kind is Kind.LOAD]


def bytes_read(part: Expression, access: Access | None = None) -> int:
    access = access or part.access
    assert access
    count = math.prod([size for size, _ in access.dims]) if part.lookups else access.distinct
    return count * part.dtype.itemsize


def _work(expression: Expression) -> int:
    return sum([part.data.work if part.kind is Kind.APPLY else 4 * len(part.lookups) for part in expression.walk()])


def is_worth_storing(value: Value, users: int) -> bool:
    """Otherwise each user computes it again. A group that holds them all stores nothing either way."""
    parts = value.expression.walk()
    loads = {(part.data, part.access): part for part in parts if part.kind is Kind.LOAD}
    if value.stored or len(parts) > 160 or len(loads) > 16:
        return not value.stored
    # The pieces of a concatenation are each read in part.
    read = sum([bytes_read(part) // (2 if part.arguments and not part.lookups else 1) for part in loads.values()])
    is_random = any([part.kind is Kind.APPLY and part.data.function is scalars.kept for part in parts])
    return users > 1 and (is_random or len(parts) > 48 or read > 1.6 * value.numel * value.dtype.itemsize)


def natural_layout(value: Value) -> Access:
    """That of its largest source, so that computing it transposes nothing."""
    whole = [part for part in loads_of(value.expression) if part.access and not part.access.broadcasts]
    largest = max(whole, key=bytes_read, default=None)
    return ranked(largest.access) if largest and largest.access else in_order(value.numel)


def short_run(value: Value, dims: Sequence[int]) -> int | None:
    """The fastest dimension, if it is a short one of these and the next is none, as in a channels_last group norm."""
    if math.prod([value.shape[dim] for dim in dims]) <= MAX_WIDTH:
        return None
    varying = [dim for dim, size in enumerate(value.shape) if size > 1]
    if len(varying) < 3 or not (strides := strides_of(natural_layout(value), value.shape)):
        return None
    order = sorted(varying, key=strides.__getitem__)
    return order[0] if order[0] in dims and order[1] not in dims and value.shape[order[0]] <= 128 else None


def lies_as(access: Access | None, shape: Sequence[int], strides: Sequence[int]) -> bool:
    return access is not None and access.dims == strided(shape, strides).dims


class Program:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.node: Node | None = None
        """The one that is being lowered."""
        self.orders = itertools.count()
        self.concatenations: dict[Expression, Concatenation] = {}
        self._copies: dict[tuple[Expression, Access], Value] = {}

    def loop(self, value: Expression, target: Expression, count: int) -> Loop:
        self.steps.append(loop := Loop(value, target, count, next(self.orders)))
        return loop

    def stored(self, value: Value, strides: Sequence[int] | None = None) -> Value:
        """The value in a new buffer, by default in its natural layout."""
        layout = natural_layout(value) if strides is None else strided(value.shape, strides)
        strides = strides_of(layout, value.shape) if strides is None else tuple(strides)
        shape = (value.numel,) if strides is None else value.shape
        target = load(Buffer(value.dtype, shape, (1,) if strides is None else strides, self.node), layout)
        joined = self.concatenations.get(value.expression) if strides else None
        if joined and joined.shape == shape and len(loads_of(value.expression)) > MOST_LOADS_IN_A_CONCATENATION:
            return Value(load(self._stored_in_pieces(joined, target.data), layout), shape)
        self.loop(value.expression, target, value.numel)
        return Value(target, value.shape)

    def _stored_in_pieces(self, joined: Concatenation, memory: Buffer) -> Buffer:
        def another_name() -> Buffer:
            return Buffer(memory.dtype, memory.shape, memory.strides, self.node, storage=memory)

        offset, parts, whole = 0, [another_name() for _ in joined.pieces], another_name()
        for piece, part in zip(joined.pieces, parts, strict=True):
            target = load(part, strided(piece.shape, memory.strides, offset))
            self.loop(cast(piece.expression, memory.dtype), target, piece.numel)
            offset += piece.shape[joined.dim] * memory.strides[joined.dim]
        assert self.node
        self.steps.append(Extern(self.node, None, parts, [whole], next(self.orders)))
        return whole

    def contiguous(self, value: Value) -> Value:
        return self.laid_out(value, contiguous_strides(value.shape))

    def laid_out(self, value: Value, strides: Sequence[int]) -> Value:
        """The value itself if it lies that way already, or else one copy for all who ask."""
        if lies_as(value.stored, value.shape, strides):
            return value
        layout = strided(value.shape, strides)
        if layout.broadcasts:
            distinct = [size if stride else 1 for size, stride in zip(value.shape, strides, strict=True)]
            part = self.viewed(value, strided(distinct, contiguous_strides(value.shape)), tuple(distinct))
            return Value(load(self.stored(part, strides).expression.data, layout), value.shape)
        key = value.expression, layout
        if key not in self._copies:
            self._copies[key] = self.stored(value, strides)
        return self._copies[key]._replace(shape=value.shape)

    def view_of(self, value: Value, strides: Sequence[int] | None = None) -> View:
        """The value as a tensor: with those strides, or with whichever come cheapest."""
        if strides is None:
            layout = value.stored or natural_layout(value)
            strides = strides_of(layout, value.shape) or contiguous_strides(value.shape)
        part = self.laid_out(value, strides).expression
        assert part.access
        return View(part.data, value.shape, tuple(strides), part.access.offset)

    def moved(self, value: Value, move: Callable[[Access], Access | None]) -> Expression:
        """Where the move does not go through to the leaves, it starts from a contiguous copy."""
        moved = value.expression.moved(move) or self.stored(value, contiguous_strides(value.shape)).expression.moved(
            move
        )
        assert moved
        return moved

    def viewed(self, value: Value, view: Access, shape: tuple[int, ...]) -> Value:
        """`view` gives the number of each new element among the old."""
        if view == in_order(value.numel):
            return Value(value.expression, shape)
        is_repeated = view.dims and not view.dims[-1][1] and math.prod(shape) >= 64 * view.distinct
        # Work that differs along a row is repeated for every element. Work that is the same along it is not.
        if is_repeated and _work(value.expression) > 2:
            value = self.laid_out(value, contiguous_strides(value.shape))
        return Value(self.moved(value, lambda access: compose(view, access)), shape)

    def broadcast(self, value: Value, shape: tuple[int, ...]) -> Expression:
        if value.shape == shape:
            return value.expression
        own = [stride * (size > 1) for size, stride in zip(value.shape, contiguous_strides(value.shape), strict=True)]
        return self.viewed(value, strided(shape, [0] * (len(shape) - len(own)) + own), shape).expression

    def reduced(self, value: Value, dims: Sequence[int], kind: Reduction, is_finish: bool = False) -> Value:
        """With its dimensions kept, in the dtype of the arithmetic. Moments are `moments`'s."""
        if all([value.shape[dim] == 1 for dim in dims]):
            return Value(cast(value.expression, _accumulated(value.dtype)), value.shape)
        loop, shape = self._reduction(value, dims, kind, is_finish)
        return Value(load(loop.target.data, in_order(math.prod(shape))), shape)

    def moments(self, value: Value, dims: Sequence[int]) -> tuple[Value, Value]:
        """The mean, and the sum of squared deviations from it."""
        count = math.prod([value.shape[dim] for dim in dims])
        value = Value(cast(value.expression, dtype := compute_type(value.dtype)), value.shape)
        if self.fits_in_registers(value, dims):
            mean = self._mean(value, dims)
            apart = apply(scalars.minus, dtype, value.expression, self.broadcast(mean, value.shape))
            spread = self.reduced(Value(apply(scalars.times, dtype, apart, apart), value.shape), dims, Reduction.SUM)
            if all([part.dtype != dtype for part in loads_of(value.expression)]):
                return mean, spread
            # In full precision the mean's rounding shows: a constant row would not come out as zeros.
            residue = self._mean(Value(apart, value.shape), dims).expression
            parts = spread.expression, residue, number(count, dtype)
            return (
                Value(apply(scalars.plus, dtype, mean.expression, residue), mean.shape),
                Value(apply(scalars.less_residue, dtype, *parts), mean.shape),
            )
        if (run := short_run(value, dims)) is not None:
            return self._moments_by_channel(value, dims, run)
        loop, shape = self._reduction(value, dims, Reduction.MOMENTS, False)
        loop.spread = Buffer(dtype, shape, contiguous_strides(shape), self.node)
        mean, spread = [Value(load(buffer, in_order(math.prod(shape))), shape) for buffer in loop.writes]
        return mean, spread

    def _moments_by_channel(self, value: Value, dims: Sequence[int], channel: int) -> tuple[Value, Value]:
        """With that dimension reduced last, the large pass reads whole vectors."""
        means, spreads = self.moments(value, [dim for dim in dims if dim != channel])
        mean, between = self.moments(means, [channel])
        scaled = apply(scalars.times, mean.dtype, between.expression, number(value.numel // means.numel, mean.dtype))
        within = self.reduced(spreads, [channel], Reduction.SUM).expression
        return mean, Value(apply(scalars.plus, mean.dtype, within, scaled), mean.shape)

    def _mean(self, value: Value, dims: Sequence[int]) -> Value:
        total = self.reduced(value, dims, Reduction.SUM)
        count = number(value.numel // total.numel, total.dtype)
        return Value(apply(scalars.over, total.dtype, total.expression, count), total.shape)

    def fits_in_registers(self, value: Value, dims: Sequence[int]) -> bool:
        """Whether the reduced elements are few, and start with those that lie side by side."""
        width, pattern = math.prod([value.shape[dim] for dim in dims]), _kept(value.shape, dims)[1]
        layout = natural_layout(value)
        sizes = common_sizes([layout, pattern])
        if not 1 < width <= MAX_WIDTH or not sizes:
            return width <= MAX_WIDTH
        steps, kept = strides_of(layout, sizes[::-1]), strides_of(pattern, sizes[::-1])
        assert steps and kept
        return kept[steps.index(1)] == 0

    def _reduction(
        self, value: Value, dims: Sequence[int], kind: Reduction, is_finish: bool
    ) -> tuple[Loop, tuple[int, ...]]:
        shape, pattern = _kept(value.shape, dims)
        if common_sizes([pattern, *[part.access for part in value.expression.walk() if part.access]]) is None:
            value = self.stored(value, contiguous_strides(value.shape))
        dtype = _accumulated(value.dtype)
        target = load(Buffer(dtype, shape, contiguous_strides(shape), self.node), pattern)
        loop = self.loop(cast(value.expression, dtype), target, value.numel)
        loop.reduction = kind
        loop.in_registers = (
            value.numel <= MAX_WIDTH * math.prod(shape) if is_finish else self.fits_in_registers(value, dims)
        )
        return loop, shape


def _accumulated(dtype: torch.dtype) -> torch.dtype:
    return compute_type(dtype) if dtype.is_floating_point else torch.int32 if dtype == torch.bool else torch.int64


def _kept(shape: Sequence[int], dims: Sequence[int]) -> tuple[tuple[int, ...], Access]:
    """The result's shape, and the place in it of each element that is reduced."""
    kept = tuple([1 if dim in dims else size for dim, size in enumerate(shape)])
    return kept, strided(shape, [stride * (dim not in dims) for dim, stride in enumerate(contiguous_strides(kept))])
