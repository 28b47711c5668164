"""Running one launch in Triton's interpreter, without TRITON_INTERPRET and whatever was imported first.

The interpreter works by patching `triton.language`. The patches here last for one launch, and also mend the places
where its arithmetic differs from a GPU's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter

from .._launchers.variant import Variant, leaves, nest
from ..ops.plan import Kind
from .triton_api import LOCK, constant

_SCALAR_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_plain_binary = interpreter.InterpreterBuilder.binary_op
# The interpreter patches the language modules that it finds among a function's globals.
_SEES_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def interpret(variant: Variant, grid: tuple[int, int, int], words: Sequence[Any]) -> None:
    builder = interpreter.interpreter_builder
    with LOCK, np.errstate(all="ignore"), _patched():
        remaining = iter(words)
        values = (
            _argument(item, next(remaining)) if isinstance(item, Kind) else constant(item)
            for _, item in leaves(variant.parameters)
        )
        arguments = nest(variant.parameters, values)
        body = _rewritten(variant.kernel.fn)
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            body(*arguments)


def _argument(kind: Kind, word: Any) -> Any:
    if kind.divisor > 1 and word % kind.divisor:
        raise AssertionError(f"a plan promised that {kind.divisor} divides {word}")
    dtype = tl.str_to_ty(kind.type, None)
    return tl.tensor(interpreter.TensorHandle(np.array([word], _SCALAR_TYPES.get(kind.type, np.uint64)), dtype), dtype)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    scope = interpreter._patch_lang(_SEES_LANGUAGE)
    try:
        for function_type in (JITFunction, interpreter.InterpretedFunction):
            scope.set_attr(
                function_type, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)
            )
        # NumPy 2.4 no longer converts a one-element array to an int.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(interpreter.InterpreterBuilder, "cast_impl", _cast)
        scope.set_attr(interpreter.InterpreterBuilder, "binary_op", _binary)
        scope.set_attr(interpreter.InterpreterBuilder, "create_fma", _fused_multiply_add)
        for name in ("create_sdiv", "create_udiv"):
            scope.set_attr(interpreter.InterpreterBuilder, name, _divide_integers)
        scope.set_attr(interpreter.ReduceOps, "sum", _tree_sum)
        for name, function in (("exp", np.exp), ("pow", np.power)):
            scope.set_attr(libdevice, name, functools.partial(_library_function, function))
        # Overflow checks take most of the time, and report nothing outside debug mode.
        builder = interpreter.interpreter_builder
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
    finally:
        scope.restore()


def _cast(builder: Any, source: Any, target: Any) -> Any:
    """The interpreter keeps bf16 as its bits, and would truncate where a GPU rounds to nearest even."""
    data = source.data
    if source.dtype.scalar == tl.bfloat16:
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if target.scalar == tl.bfloat16:
        data = data.astype(np.float32)
        bits = data.view(np.uint32)
        data = np.where(np.isnan(data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target.scalar)


def _binary(builder: Any, *args: Any) -> Any:
    """The interpreter gives a comparison the type of its operands, and so widens it when it is broadcast."""
    result = _plain_binary(builder, *args)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _fused_multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return interpreter.TensorHandle(
        (x.data.astype(np.longdouble) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def _divide_integers(builder: Any, a: Any, b: Any) -> Any:
    if not b.data.all():
        raise RuntimeError("ZeroDivisionError")  # as PyTorch does on the CPU
    return builder.create_idiv(a, b)


def _library_function(function: Callable[..., Any], *operands: Any) -> Any:
    first = operands[0]
    data = function(*[operand.handle.data.astype(np.float64) for operand in operands])
    return tl.tensor(interpreter.TensorHandle(data.astype(first.handle.data.dtype), first.dtype.scalar), first.type)


def _tree_sum(reduction: Any, tensor: Any) -> Any:
    """A GPU adds a tile as a tree. NumPy does so only along a contiguous axis, and is less accurate along others."""
    data, axis = tensor.handle.data, reduction.axis
    if axis is None:
        total = np.sum(data, keepdims=reduction.keep_dims)
    else:
        total = np.ascontiguousarray(np.moveaxis(data, axis, -1)).sum(-1)
        total = np.expand_dims(total, axis) if reduction.keep_dims else total
    return reduction.to_tensor(total, tensor.dtype)
