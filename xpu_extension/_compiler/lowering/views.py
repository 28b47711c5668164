"""Views, which move an expression's leaves, and the ops that put a tensor together from pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._compat.torch_api import spread_arguments
from ...ops.core.plan import contiguous_strides
from .. import scalars
from ..access import strided, strides_of, widened
from ..ir import Expression, Kind, Value, apply, cast, load, number
from ..program import Concatenation, Program
from .maps import constant, position
from .rules import Context, lowers

aten = torch.ops.aten

MAX_PIECES = 8
"""Every element takes the instructions of all pieces."""

_RESHAPES: tuple[Any, ...] = aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.alias.default
_RESHAPES += aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.detach.default
_MOVES: tuple[Any, ...] = (
    aten.permute.default,
    aten.t.default,
    aten.transpose.int,
    aten.expand.default,
    aten.slice.Tensor,
)
_MOVES += aten.select.int, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, aten.diagonal.default
VIEWS = frozenset([*_RESHAPES, *_MOVES, aten.unfold.default])


@lowers(*_RESHAPES)
def reshape(context: Context, x: Value, *arguments: Any) -> Value:
    return Value(x.expression, context.shape)


@lowers(*_MOVES, aten.unfold.default)
def view(context: Context, x: Value, *arguments: Any) -> Value | list[Value]:
    """PyTorch says what the view does, on a meta tensor: to the value's place in memory, or else to its numbering."""
    strides = strides_of(x.stored, x.shape) if x.stored else None
    meta = torch.empty_strided(x.shape, strides or contiguous_strides(x.shape), dtype=torch.int8, device="meta")

    def value_of(result: torch.Tensor) -> Value:
        shape, offset = tuple(result.shape), int(result.storage_offset())
        if x.stored and strides is not None:
            return Value(load(x.expression.data, strided(shape, result.stride(), x.stored.offset + offset)), shape)
        return context.program.viewed(x, strided(shape, result.stride(), offset), shape)

    results = context.op(meta, *spread_arguments(context.op, [meta, *arguments])[0][1:])
    return value_of(results) if isinstance(results, torch.Tensor) else list(map(value_of, results))


def _placed(program: Program, piece: Value, dim: int, before: int, size: int) -> tuple[Expression, Expression]:
    """The piece continued along `dim` to that size, reading nothing outside itself, and where it is itself."""
    shape = (*piece.shape[:dim], size, *piece.shape[dim + 1 :])
    along = position(strided(shape, [int(other == dim) for other in range(len(shape))]))
    ends = before, before + piece.shape[dim]
    dtype = torch.int32 if size < 2**31 else torch.int64
    inside = apply(scalars.within, torch.bool, along, *[number(end, dtype) for end in ends])

    def continued(value: Value) -> Expression | None:
        new: dict[Expression, Expression] = {}
        for part in value.expression.walk():
            access = part.access and widened(part.access, piece.shape, dim, before, size)
            if part.lookups or (part.access and not access):
                return None
            arguments = tuple([new[argument] for argument in part.arguments])
            if part.kind is Kind.LOAD and access and part.access and access.distinct != part.access.distinct:
                arguments = (apply(scalars.both, torch.bool, inside, *arguments) if arguments else inside,)
            new[part] = Expression(part.kind, part.dtype, part.data, arguments, access, origin=part.origin)
        return new[value.expression]

    expression = continued(piece) or continued(program.stored(piece, contiguous_strides(piece.shape)))
    assert expression
    return expression, inside


def _overlaid(context: Context, base: Expression, piece: Value, dim: int, before: int) -> Value:
    piece = Value(cast(piece.expression, context.dtype), piece.shape)
    expression, inside = _placed(context.program, piece, dim, before, context.shape[dim])
    return Value(apply(scalars.choose, context.dtype, inside, expression, base), context.shape)


@lowers(aten.cat.default)
def cat(context: Context, pieces: Sequence[Value], dim: int) -> Value | None:
    if len(pieces) > MAX_PIECES:
        return None
    dim, first = dim % len(context.shape), Value(cast(pieces[0].expression, context.dtype), pieces[0].shape)
    if len(pieces) == 1:
        return first
    value, before = (
        Value(_placed(context.program, first, dim, 0, context.shape[dim])[0], context.shape),
        first.shape[dim],
    )
    for piece in pieces[1:]:
        value, before = _overlaid(context, value.expression, piece, dim, before), before + piece.shape[dim]
    context.program.concatenations[value.expression] = Concatenation(pieces, dim, context.shape)
    return value


@lowers(aten.slice_scatter.default)
def slice_scatter(
    context: Context, x: Value, piece: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value | None:
    dim %= len(x.shape)
    before = slice(start, end).indices(x.shape[dim])[0]
    return _overlaid(context, x.expression, piece, dim, before) if step == 1 else None


@lowers(aten.select_scatter.default)
def select_scatter(context: Context, x: Value, piece: Value, dim: int, index: int) -> Value:
    dim %= len(x.shape)
    piece = Value(piece.expression, (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    return _overlaid(context, x.expression, piece, dim, index % x.shape[dim])


@lowers(aten.constant_pad_nd.default)
def pad(context: Context, x: Value, amounts: Sequence[int], value: float) -> Value | None:
    filling = constant(value, context.dtype)
    if filling is None or min(amounts, default=0) < 0:
        return None
    for pair in range(len(amounts) // 2):
        if context.shape[dim := len(x.shape) - 1 - pair] != x.shape[dim]:
            shape = (*x.shape[:dim], context.shape[dim], *x.shape[dim + 1 :])
            x = _overlaid(context._replace(shape=shape), filling, x, dim, amounts[2 * pair])
    return x


@lowers(aten.repeat.default)
def repeat(context: Context, x: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    sizes = [size for pair in zip(repeats, shape, strict=True) for size in pair]
    strides = [stride for own in contiguous_strides(shape) for stride in (0, own)]
    return context.program.viewed(x, strided(sizes, strides), context.shape)
