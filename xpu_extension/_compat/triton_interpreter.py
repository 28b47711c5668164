"""Running one launch in Triton's interpreter, without TRITON_INTERPRET and whatever was imported first.

The interpreter works by patching `triton.language`. The patches here last for one launch, and also mend the places
where its arithmetic differs from a GPU's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction, interpreter

from ..ops.core.plan import Kind
from ..ops.core.variant import Variant, leaves, nest
from .triton_compiler import alone, constant
from .triton_libdevice import interpretable, patched_libdevice

_SCALAR_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_described: dict[Hashable, Any] = {}
_plain_binary = interpreter.InterpreterBuilder.binary_op
# The interpreter patches the language modules that it finds among a function's globals.
_SEES_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def interpret(variant: Variant, grid: tuple[int, int, int], words: Sequence[Any]) -> None:
    remaining = iter(words)
    values = (
        _argument(item, next(remaining)) if isinstance(item, Kind) else interpretable(constant(item))
        for _, item in leaves(variant.parameters)
    )
    _run(variant.kernel, grid, nest(variant.parameters, values))


def interpret_call(kernel: Any, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
    """An ordinary launch, with a value for each of the kernel's parameters."""
    arguments = [
        interpretable(value) if parameter.is_constexpr else _converted(value, parameter.annotation_type)
        for parameter, value in zip(kernel.params, values, strict=True)
    ]
    _run(kernel, grid, arguments)


def _converted(value: Any, annotation: str = "") -> Any:
    """The interpreter would leave a float in double precision, and ignore annotations."""
    if type(value) is tuple:
        return tuple(map(_converted, value))
    if isinstance(value, bool):
        return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
    if isinstance(value, float) or (isinstance(value, int) and annotation in _SCALAR_TYPES):
        return _argument(Kind(annotation if annotation in _SCALAR_TYPES else "fp32", 1), value)
    return interpreter._implicit_cvt(value)


def _run(kernel: Any, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
    builder = interpreter.interpreter_builder
    with alone(), np.errstate(all="ignore"), _patched(), patched_libdevice():
        body = _rewritten(kernel.fn)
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
    """Triton's rewriting loses the closure, and no patch reaches a function that was imported by name."""
    body = interpreter.InterpretedFunction(function).rewrite()
    names = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    patched = {name: interpretable(value) for name, value in names.items()}
    if not function.__closure__ and all(patched[name] is value for name, value in names.items()):
        return body
    return types.FunctionType(body.__code__, patched, body.__name__, body.__defaults__, body.__closure__)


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
        # Overflow checks take most of the time, and report nothing outside debug mode.
        builder = interpreter.interpreter_builder
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        scope.set_attr(interpreter, "_get_np_dtype", _numpy_type)
        scope.set_attr(tl.block_type, "__init__", _start_block_type)
        scope.set_attr(tl.tensor, "__init__", _start_tensor)
        yield
    finally:
        scope.restore()


# Half of the interpreter's time goes into describing the same few types again, so these three remember.
def _numpy_type(dtype: Any, find: Callable[[Any], Any] = interpreter._get_np_dtype) -> Any:
    return _described[dtype.name] if dtype.name in _described else _described.setdefault(dtype.name, find(dtype))


def _start_block_type(self: Any, element: Any, shape: Any, start: Callable[..., None] = tl.block_type.__init__) -> None:
    key = element.name, *[getattr(size, "value", size) for size in shape]
    if key not in _described:
        start(self, element, shape)
        _described[key] = vars(self)
    vars(self).update(_described[key], element_ty=element)


def _start_tensor(self: Any, handle: Any, type: Any, start: Callable[..., None] = tl.tensor.__init__) -> None:
    key = tl.tensor, type.name
    if key not in _described:
        start(self, None, type)
        _described[key] = dict(vars(self))
    vars(self).update(_described[key], handle=handle, type=type, dtype=type.scalar)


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


def _tree_sum(reduction: Any, tensor: Any) -> Any:
    """A GPU adds a tile as a tree. NumPy does so only along a contiguous axis, and is less accurate along others."""
    data, axis = tensor.handle.data, reduction.axis
    if axis is None:
        total = np.sum(data, keepdims=reduction.keep_dims)
    else:
        total = np.ascontiguousarray(np.moveaxis(data, axis, -1)).sum(-1)
        total = np.expand_dims(total, axis) if reduction.keep_dims else total
    return reduction.to_tensor(total, tensor.dtype)
