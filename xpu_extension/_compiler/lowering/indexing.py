"""Gathered loads, and scattered stores that add."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.core.plan import contiguous_strides
from .. import scalars
from ..access import strided, strides_of
from ..ir import Buffer, Expression, Kind, Lookup, Value, View, apply, load, number
from .externs import call, each
from .rules import Context, lowers

aten = torch.ops.aten

_INDEX_DTYPES = torch.int32, torch.int64
_ATOMIC_DTYPES = torch.float32, torch.float64, torch.int32, torch.int64


def _table(context: Context, x: Value) -> View:
    """In memory, without repeating what is the same along a dimension."""
    found = [strides_of(part.access, x.shape) for part in x.expression.walk() if part.access]
    varies = [any([strides is None or strides[dim] for strides in found]) for dim in range(len(x.shape))]
    distinct = tuple([size if own else 1 for size, own in zip(x.shape, varies, strict=True)])
    if x.stored or distinct == x.shape:
        return context.program.view_of(x)
    return context.program.view_of(
        x, [step * own for step, own in zip(contiguous_strides(distinct), varies, strict=True)]
    )


def _reached(
    table: View, shape: Sequence[int], strides: Sequence[int], indices: dict[int, Expression], wraps: bool = False
) -> Expression:
    """A load that moves by `strides` along `shape`, and by an index along each of some of the table's dimensions."""
    lookups = tuple([Lookup(table.shape[dim], table.strides[dim], wraps) for dim in indices])
    access = strided(shape, strides, table.offset)
    return Expression(Kind.LOAD, table.buffer.dtype, table.buffer, tuple(indices.values()), access, lookups)


def _by_element(table: View, dim: int, index: Value) -> Expression:
    strides = [stride * (other != dim) for other, stride in enumerate(table.strides)]
    return _reached(table, index.shape, strides, {dim: index.expression})


def _by_slice(context: Context, table: View, dim: int, index: Value, shape: tuple[int, ...]) -> Expression:
    spread = Value(index.expression, (index.numel, *[1] * (len(shape) - dim - 1)))
    return _by_element(table, dim, Value(context.program.broadcast(spread, shape), shape))


def _check_bounds(context: Context, arguments: Sequence[Any], *indices: Value | None) -> None:
    """A GPU's kernel asserts them. On the CPU PyTorch raises an error that names the index, so its op runs too."""

    def given(value: Value) -> View:
        is_index = any([value is index for index in indices])
        zeros = Value(number(0, value.dtype), value.shape)
        return context.program.view_of(value) if is_index else context.program.view_of(zeros, [0] * len(value.shape))

    if context.device.type == "cpu":
        call(context.program, context.op, each(Value, given, arguments), [])


@lowers(aten.gather.default)
def gather(context: Context, x: Value, dim: int, index: Value, *options: Any) -> Value | None:
    if not x.shape or len(index.shape) != len(x.shape):
        return None
    _check_bounds(context, [x, dim, index := Value(*index), *options], index)
    return Value(_by_element(_table(context, x), dim % len(x.shape), index), context.shape)


@lowers(aten.index_select.default)
def index_select(context: Context, x: Value, dim: int, index: Value) -> Value | None:
    if not x.shape:
        return None
    _check_bounds(context, [x, dim, index := Value(*index)], index)
    return Value(_by_slice(context, _table(context, x), dim % len(x.shape), index, context.shape), context.shape)


@lowers(aten.embedding.default)
def embedding(context: Context, weight: Value, index: Value, *options: Any) -> Value:
    _check_bounds(context, [weight, index, *options], index)
    rows = index.numel, weight.shape[1]
    return Value(_by_slice(context, _table(context, weight), 0, index, rows), context.shape)


@lowers(aten.index.Tensor)
def index(context: Context, x: Value, indices: Sequence[Value | None]) -> Value | None:
    given = {dim: Value(*one) for dim, one in enumerate(indices) if one is not None}
    if any([one.dtype not in _INDEX_DTYPES for one in given.values()]):
        return None
    _check_bounds(context, [x, [given.get(dim) for dim in range(len(indices))]], *given.values())
    table, shape = _table(context, x), context.shape
    others = [stride for dim, stride in enumerate(table.strides) if dim not in given]
    # The indices' common shape takes the place of their dimensions if those adjoin, and otherwise comes first.
    before = min(given) if max(given) - min(given) < len(given) else 0
    trailing = (1,) * (len(others) - before)
    spread = {
        dim: context.program.broadcast(Value(one.expression, one.shape + trailing), shape) for dim, one in given.items()
    }
    strides = [*others[:before], *[0] * (len(shape) - len(others)), *others[before:]]
    return Value(_reached(table, shape, strides, spread, wraps=True), shape)


@lowers(aten.nll_loss_forward.default)
def nll_loss(context: Context, x: Value, target: Value, weight: Any, reduction: int, ignored: int) -> Any:
    """Only as a lookup: one loss for each row, without weights."""
    if weight is not None or reduction or len(x.shape) != 2 or target.dtype != torch.int64:
        return None
    _check_bounds(context, [x, target, weight, reduction, ignored], target)
    counted = apply(scalars.differ, torch.bool, target.expression, number(ignored, torch.int64))
    index = apply(scalars.choose, torch.int64, counted, target.expression, number(0, torch.int64))
    found = _by_element(_table(context, x), 1, Value(index, (*target.shape, 1)))
    zero = number(0, x.dtype)
    losses = apply(scalars.choose, x.dtype, counted, apply(scalars.minus, x.dtype, zero, found), zero)
    return [Value(losses, context.shape), Value(zero, ())]


def _start_from(context: Context, x: Value) -> View | None:
    """A copy to add to. PyTorch's own kernel takes atomics as well, except in deterministic mode."""
    if not x.shape or x.dtype not in _ATOMIC_DTYPES or torch.are_deterministic_algorithms_enabled():
        return None
    strides = contiguous_strides(x.shape)
    start = context.program.stored(x, strides).expression.data
    return View(Buffer(x.dtype, x.shape, strides, context.program.node, storage=start), x.shape, strides)


def _added(context: Context, result: View, target: Expression, source: Value) -> Value:
    assert result.buffer.storage
    context.program.loop(source.expression, target, source.numel).after.append(result.buffer.storage)
    return Value(load(result.buffer, strided(result.shape, result.strides)), result.shape)


@lowers(aten.scatter_add.default)
def scatter_add(context: Context, x: Value, dim: int, index: Value, source: Value) -> Value | None:
    if not len(x.shape) == len(index.shape) == len(source.shape) or not (result := _start_from(context, x)):
        return None
    _check_bounds(context, [x, dim, index := Value(*index), source], index)
    part = context.program.viewed(source, strided(index.shape, contiguous_strides(source.shape)), index.shape)
    return _added(context, result, _by_element(result, dim % len(x.shape), index), part)


@lowers(aten.index_add.default)
def index_add(context: Context, x: Value, dim: int, index: Value, source: Value, alpha: float) -> Value | None:
    if alpha != 1 or len(source.shape) != len(x.shape) or not (result := _start_from(context, x)):
        return None
    _check_bounds(context, [x, dim, index := Value(*index), source, alpha], index)
    return _added(context, result, _by_slice(context, result, dim % len(x.shape), index, source.shape), source)
