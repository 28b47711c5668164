"""Reductions that a group can hold: sums, extrema and moments."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...ops.core.dtypes import compute_type
from ...ops.core.plan import contiguous_strides
from ...ops.engines.fused import Reduction
from .. import scalars
from ..access import strided
from ..ir import Value, apply, cast, number
from .rules import Context, lowers

aten = torch.ops.aten

MAX_UNROLLED = 8
"""So few terms that lie far apart are added as a map, which fuses with anything."""

Dims = Sequence[int] | int | None


def _dims(x: Value, dims: Dims) -> list[int]:
    chosen = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted([dim % len(x.shape) for dim in chosen]) if x.shape else []


def _count(x: Value, dims: Sequence[int]) -> int:
    return math.prod([x.shape[dim] for dim in dims])


def _result(context: Context, value: Value) -> Value:
    return Value(cast(value.expression, context.dtype), context.shape)


def _divided(value: Value, divisor: float) -> Value:
    return Value(apply(scalars.over, value.dtype, value.expression, number(divisor, value.dtype)), value.shape)


def _total(context: Context, x: Value, dims: list[int]) -> Value:
    program, count = context.program, _count(x, dims)
    wide = compute_type(context.dtype) if context.dtype.is_floating_point else torch.int64
    x = Value(cast(cast(x.expression, context.dtype), wide), x.shape)
    is_few = len(dims) == 1 and 1 < count <= MAX_UNROLLED and x.numel >= 2**12 and len(x.expression.walk()) < 8
    if not is_few or program.fits_in_registers(x, dims):
        return program.reduced(x, dims, Reduction.SUM)
    shape, strides = (
        tuple([1 if dim in dims else size for dim, size in enumerate(x.shape)]),
        contiguous_strides(x.shape),
    )
    terms = [program.viewed(x, strided(shape, strides, i * strides[dims[0]]), shape).expression for i in range(count)]
    return Value(functools.reduce(functools.partial(apply, scalars.plus, wide), terms), shape)


@lowers(aten.sum.dim_IntList, aten.mean.dim)
def sum_or_mean(context: Context, x: Value, dims: Dims, *options: Any) -> Value:
    total = _total(context, x, chosen := _dims(x, dims))
    is_mean = context.op in (aten.mean.dim, aten.mean.default)
    return _result(context, _divided(total, _count(x, chosen)) if is_mean else total)


@lowers(aten.sum.default, aten.mean.default)
def whole_sum_or_mean(context: Context, x: Value, *options: Any) -> Value:
    return sum_or_mean(context, x, None)


@lowers(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extremum(context: Context, x: Value, dims: Dims = None, *options: Any) -> Value:
    kind = Reduction.MAX if context.op in (aten.amax.default, aten.max.default) else Reduction.MIN
    return _result(context, context.program.reduced(x, _dims(x, dims), kind))


@lowers(aten.any.default, aten.any.dim, aten.all.default, aten.all.dim)
def any_or_all(context: Context, x: Value, dim: int | None = None, *options: Any) -> Value:
    kind = Reduction.MAX if context.op.overloadpacket is aten.any else Reduction.MIN
    return _result(
        context, context.program.reduced(Value(cast(x.expression, torch.bool), x.shape), _dims(x, dim), kind)
    )


@lowers(aten.var.correction, aten.var_mean.correction)
def variance(context: Context, x: Value, dims: Dims, correction: float | None, *options: Any) -> Any:
    chosen = _dims(x, dims)
    divisor = _count(x, chosen) - (1 if correction is None else correction)
    if divisor <= 0:
        return None  # PyTorch warns
    mean, spread = context.program.moments(x, chosen)
    result = _result(context, _divided(spread, divisor))
    return result if context.op is aten.var.correction else [result, _result(context, mean)]
