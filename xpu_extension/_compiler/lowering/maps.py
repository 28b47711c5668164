"""Maps: the pointwise ops, casts, constants and dropout's mask."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._compat.torch_api import overload_of
from ..._custom_ops.dropout_mask import dropout_mask, threshold_of
from ...ops import OPS
from ...ops.core.dtypes import compute_type
from ...ops.core.exact import exact
from ...ops.core.plan import TYPE_NAMES, Decline, Device, Number, Operand, Tensor, contiguous_strides
from ...ops.engines.pointwise import pointwise_linear
from .. import scalars
from ..access import Access, in_order, strides_of
from ..ir import Expression, Function, Kind, Value, apply, cast, number
from ..program import Program, natural_layout, short_run
from .planners import builtin, trial
from .rules import Context, lowers

aten, prims = torch.ops.aten, torch.ops.prims

_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_DIVISIONS = "div.Tensor_mode", "floor_divide", "remainder", "fmod"
_STEPS = "floor", "ceil", "round", "trunc", "sign", "sgn", *_DIVISIONS
_CHEAP = "add", "sub", "mul", "neg", "where", "masked_fill", "relu", "abs"
_ON_TENSORS = {
    getattr(aten, name).Scalar: getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div", "remainder")
} | {aten.div.Scalar_mode: aten.div.Tensor_mode}
_MAPS = [
    overload_of("aten", name)
    for name, op in OPS.items()
    if op.namespace == "aten"
    and getattr(op.planner, "func", op.planner).__module__.rpartition(".")[0].endswith(".elementwise")
    and not name.partition(".")[0].endswith("_")
]


@functools.lru_cache(maxsize=4096)
def _recipe(op: Any, device: Device, described: tuple[Any, ...], key: Any) -> tuple[Function, list[Any]] | None:
    """What the op's own planner would launch: its function, and each source as an argument's position or a number."""
    name = op.name().partition("::")[2]
    arguments = [
        Tensor(position, item[0], item[1], (1,) * len(item[1])) if type(item) is tuple else item
        for position, item in enumerate(described)
    ]
    try:
        plan = trial(builtin(op), device, arguments, len(arguments))[0]
    except Decline:
        return None
    if len(plan.launches) != 1 or plan.calls or plan.launches[0].kernel is not pointwise_linear:
        return None
    launch = dict(zip(pointwise_linear.arg_names, plan.launches[0].arguments, strict=True))
    common, dtype = launch["COMMON"], plan.buffers[0].dtype
    sources: list[Any] = []
    for source in launch["sources"]:
        single = source.tensor if type(source) is Operand else source[0]
        if type(single) is Number:
            sources.append((single.value, common if common.is_floating_point else _DTYPES[single.kind.type]))
        else:
            sources.append(single.slot)
    if (
        name.startswith(_DIVISIONS)
        and not common.is_floating_point
        and not (type(sources[1]) is tuple and sources[1][0])
    ):
        return None  # masked lanes would divide by zero, which on the CPU is an error
    is_cheap = dtype == torch.bool or name.partition(".")[0] in _CHEAP
    is_step = dtype == torch.bool or name.startswith(_STEPS)
    return Function(launch["FUNCTION"], common, launch["INNER"], is_step, 1 if is_cheap else 4), sources


def _read_alike(program: Program, arguments: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """With each large argument that is read many times stored along the dimension where the whole ones are fast."""
    count, values = math.prod(shape), [one for one in arguments if type(one) is Value]
    repeated = [one for one in values if 2**14 <= one.numel <= count // 4]
    whole = [one for one in values if repeated and one.shape == shape]
    leading = strides_of(natural_layout(whole[0]), shape) if whole else None
    if not leading:
        return tuple(arguments)
    fast = min([dim for dim in range(-len(shape), 0) if shape[dim] > 1], key=leading.__getitem__)

    def along_it(value: Value) -> Value:
        own = strides_of(natural_layout(value), value.shape)
        if -fast > len(value.shape) or value.shape[fast] == 1 or (own and own[fast] == 1):
            return value
        dims = sorted(range(-len(value.shape), 0), key=leading.__getitem__, reverse=True)
        dense = contiguous_strides(tuple([value.shape[dim] for dim in dims]))
        return program.laid_out(value, [dense[dims.index(dim)] for dim in sorted(dims)])

    return tuple([along_it(one) if any([one is other for other in repeated]) else one for one in arguments])


def _by_channel(program: Program, arguments: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """With each value for a few neighbouring channels stored once for each of them, so that it is read in vectors."""
    whole = next((one for one in arguments if type(one) is Value and one.shape == shape), None)

    def spread(value: Value) -> Value:
        if not whole or len(value.shape) != len(shape):
            return value
        if (run := short_run(whole, [dim for dim, size in enumerate(value.shape) if size == 1])) is None:
            return value
        wider = (*value.shape[:run], shape[run], *value.shape[run + 1 :])
        return program.contiguous(Value(program.broadcast(value, wider), wider))

    return tuple([spread(one) if type(one) is Value else one for one in arguments])


@lowers(*_MAPS, *_ON_TENSORS)
def pointwise(context: Context, *arguments: Any) -> Value | None:
    op = _ON_TENSORS.get(context.op, context.op)
    if op is aten.div.Tensor and type(arguments[1]) in (int, float) and 1e-30 < abs(arguments[1]) < 1e30:
        # As PyTorch does on a GPU.
        op, arguments = aten.mul.Tensor, (arguments[0], 1 / arguments[1])
    described = tuple([(one.dtype, (2,) * bool(one.shape)) if type(one) is Value else one for one in arguments])
    key = torch.get_default_dtype(), *[exact(one) for one in arguments if type(one) is not Value]
    recipe = _recipe(op, context.device, described, key)
    if recipe is None:
        return None
    program, shape = context.program, context.shape
    arguments = _by_channel(program, _read_alike(program, arguments, shape), shape)
    parts = [number(*one) if type(one) is tuple else program.broadcast(arguments[one], shape) for one in recipe[1]]
    return Value(Expression(Kind.APPLY, context.dtype, recipe[0], tuple(parts), origin=program.node), shape)


def _copy_of(context: Context, source: Value) -> Value:
    return Value(cast(context.program.broadcast(source, context.shape), context.dtype, True), context.shape)


@lowers(aten.clone.default, aten._to_copy.default, prims.convert_element_type.default, aten.lift_fresh_copy.default)
def convert(context: Context, x: Value, *options: Any) -> Value:
    return _copy_of(context, x)


@lowers(aten.copy.default, aten.fill.Tensor)
def copy(context: Context, target: Value, source: Any, *options: Any) -> Value | None:
    return _copy_of(context, source) if type(source) is Value else None


def constant(value: complex, dtype: torch.dtype) -> Expression | None:
    """None if PyTorch would refuse it."""
    try:
        return number(torch.full((), value, dtype=dtype, device="cpu").item(), dtype)
    except RuntimeError:
        return None


def _filling(position: int | None, value: int = 0) -> Any:
    def fill(context: Context, *arguments: Any) -> Value | None:
        expression = constant(value if position is None else arguments[position], context.dtype)
        return Value(expression, context.shape) if expression else None

    return fill


lowers(aten.scalar_tensor.default)(_filling(0))
lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar)(_filling(1))
lowers(aten.new_full.default)(_filling(2))
lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(_filling(None, 1))
lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(_filling(None))
lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)(_filling(None))


def position(access: Access, dtype: torch.dtype = torch.int32) -> Expression:
    """As int32 it keeps the kernel's index type, which may be wider."""
    return Expression(Kind.POSITION, dtype, access=access)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(context: Context, *arguments: Any) -> Value | None:
    start = 0 if context.op is aten.arange.default else arguments[0]
    step = arguments[2] if context.op is aten.arange.start_step else 1
    dtype = compute_type(context.dtype) if context.dtype.is_floating_point else torch.int64
    if not dtype.is_floating_point and (type(start), type(step)) != (int, int):
        return None
    dtype = torch.float64 if dtype.is_floating_point and context.device.type == "cpu" else dtype
    steps = apply(scalars.times, dtype, position(in_order(context.shape[0]), dtype), number(step, dtype))
    return Value(cast(apply(scalars.plus, dtype, steps, number(start, dtype)), context.dtype), context.shape)


@lowers(dropout_mask)
def mask(context: Context, seeds: Value, which: int, shape: Sequence[int], ratio: float) -> Value:
    count = math.prod(shape)
    seed = context.program.viewed(seeds, Access(which, ()), ())
    threshold = number(threshold_of(ratio), torch.int32)
    kept = apply(
        scalars.kept, torch.bool, context.program.broadcast(seed, (count,)), position(in_order(count)), threshold
    )
    return Value(kept, context.shape)
