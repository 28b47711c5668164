"""`libdevice` for the interpreter, which has none. Floats are computed in float64 and rounded once."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Array = Any

without_overrides: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
"""Whoever overrides ops on the CPU sets it, since the kernel that is running may be the one that serves an op here."""
_MODULES = [f"triton.language.extra.{vendor}libdevice" for vendor in ("", "cuda.", "hip.", "intel.")]


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[[Array], Array]:
    def on_array(x: Array) -> Array:
        with without_overrides():
            return function(torch.from_numpy(x)).numpy()

    return on_array


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def _remainder(x: float, y: float) -> float:
    return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)


def _round(x: Array) -> Array:
    """Halves go away from zero."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _logb(x: Array) -> Array:
    return np.where(np.isfinite(x), np.where(x == 0, -np.inf, np.frexp(x)[1] - 1), np.abs(x))


def _sinpi(x: Array) -> Array:
    nearest = np.rint(x)
    return np.where(x - nearest == 0, 0 * x, np.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2)))


def _norm(*sides: Array) -> Array:
    return functools.reduce(np.hypot, sides)


def _reciprocal(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: 1 / function(*operands)


def _each(function: Callable[..., Any], dtype: Any = np.float64) -> Callable[..., Array]:
    return np.vectorize(function, [dtype])


_normcdfinv, _erfc = _from_torch(torch.special.ndtri), _each(math.erfc)
_SAME_IN_NUMPY = "cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot log log10 log1p log2 rint sin sinh sqrt"
_REAL: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in (*_SAME_IN_NUMPY.split(), "tan", "tanh", "trunc")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _from_torch(getattr(torch.special, f"bessel_{name}")) for name in ("j0", "j1", "y0", "y1")},
    **{f"cyl_bessel_{name}": _from_torch(getattr(torch.special, name)) for name in ("i0", "i1")},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erfinv", "erfcx")},
    **dict.fromkeys(["ldexp", "scalbn"], lambda x, n: np.ldexp(x, n.astype(np.int32))),
    **dict.fromkeys(["norm3d", "norm4d"], _norm),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], _reciprocal(_norm)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "divide": np.divide,
    "rcp": np.reciprocal,
    "fma": lambda x, y, z: x.astype(np.longdouble) * y + z,
    "pow": np.power,
    "exp10": lambda x: 10.0**x,
    "rsqrt": _reciprocal(np.sqrt),
    "rcbrt": _reciprocal(np.cbrt),
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(0.5 - np.abs(x) % 2) + 0.0,
    "erf": _each(math.erf),
    "erfc": _erfc,
    "erfcinv": lambda x: -_normcdfinv(x / 2) / math.sqrt(2),
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": _normcdfinv,
    "lgamma": _from_torch(torch.lgamma),
    "tgamma": _each(_gamma),
    "remainder": _each(_remainder),
    "nearbyint": np.rint,
    "round": _round,
    "logb": _logb,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def _real(function: Callable[..., Array], *operands: Array) -> Array:
    if operands[0].dtype.kind != "f":
        raise TypeError(f"it takes floats, not {operands[0].dtype}")
    return function(*[operand.astype(np.float64) for operand in operands]).astype(operands[0].dtype)


def _to_integer(rounding: Callable[[Array], Array], dtype: str, x: Array) -> Array:
    """Saturates, as a GPU does. Triton types an unsigned result as signed."""
    limits = np.iinfo(dtype)
    clamp = _each(lambda value: int(min(max(value, limits.min), limits.max)), object)
    return clamp(rounding(np.nan_to_num(x.astype(np.float64)))).astype(dtype).view(dtype.removeprefix("u"))


def _of_bits(function: Callable[[str], int], dtype: str | None, x: Array) -> Array:
    """`function` gets the binary digits, highest first."""
    width = 8 * x.itemsize
    each = _each(lambda value: function(format(value % 2**width, f"0{width}b")), object)
    return each(x).astype(np.uint64).astype(dtype or x.dtype)


def _widened(function: Callable[..., Array]) -> Callable[..., Array]:
    """Computes in Python's integers, which do not overflow, and then wraps."""
    return lambda *xs: (function(*[x.astype(object) for x in xs]) % 2**64).astype(np.uint64).astype(xs[0].dtype)


_INTEGERS = {"int": "int32", "uint": "uint32", "ll": "int64", "ull": "uint64"}
_FLOATS = {"float": "float32", "double": "float64"}
_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{
        spelling: functools.partial(_real, function)
        for name, function in _REAL.items()
        for spelling in (name, f"{name}_rn", f"fast_{name}f")
    },
    **{
        f"{source}2{target}_{mode}": functools.partial(_to_integer, rounding, dtype)
        for source in _FLOATS
        for target, dtype in _INTEGERS.items()
        for mode, rounding in _ROUNDINGS.items()
    },
    **{
        f"{source}2{target}_rn": lambda x, dtype=dtype: x.astype(dtype)
        for source in (*_INTEGERS, "double")
        for target, dtype in _FLOATS.items()
    },
    **dict.fromkeys(["int_as_float", "uint_as_float", "longlong_as_double"], lambda x: x.view(f"f{x.itemsize}")),
    **dict.fromkeys(["float_as_int", "float_as_uint", "double_as_longlong"], lambda x: x.view(f"i{x.itemsize}")),
    **dict.fromkeys(["finitef", "isfinited"], np.isfinite),
    **{name: getattr(np, name) for name in ("abs", "isnan", "isinf", "nextafter")},
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "llrint": functools.partial(_to_integer, np.rint, "int64"),
    "llround": functools.partial(_to_integer, _round, "int64"),
    "ilogb": lambda x: _to_integer(np.rint, "int32", np.where(np.isnan(x), -np.inf, _logb(x))),
    "double2loint": lambda x: x.view(np.int64).astype(np.int32),
    "double2hiint": lambda x: (x.view(np.int64) >> 32).astype(np.int32),
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | low.astype(np.uint32)).view(np.float64),
    "clz": functools.partial(_of_bits, lambda bits: len(bits) - len(bits.lstrip("0")), "int32"),
    "popc": functools.partial(_of_bits, lambda bits: bits.count("1"), "int32"),
    "ffs": functools.partial(_of_bits, lambda bits: bits[::-1].find("1") + 1, "int32"),
    "brev": functools.partial(_of_bits, lambda bits: int(bits[::-1], 2), None),
    "mulhi": lambda x, y: _widened(lambda a, b: a * b >> 8 * x.itemsize)(x, y),
    "hadd": _widened(lambda x, y: x + y >> 1),
    "rhadd": _widened(lambda x, y: x + y + 1 >> 1),
    "sad": _widened(lambda x, y, z: abs(x - y) + z),
}


def _call(name: str, *arguments: Any) -> Any:
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"xpu_extension: libdevice.{name} is not in the interpreter, and needs a GPU")
    operands = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    try:
        if any(operand.dtype.is_floating() and operand.dtype.primitive_bitwidth < 32 for operand in operands):
            raise TypeError("it takes no half precision, so convert to float32 first")
        data = _FUNCTIONS[name](*np.broadcast_arrays(*[operand.handle.data for operand in operands]))
    except TypeError as error:
        raise TypeError(f"xpu_extension: libdevice.{name}: {error}") from None
    dtype = tl.int1 if data.dtype == np.bool_ else getattr(tl, data.dtype.name)
    is_block = any(operand.type.is_block() for operand in operands)
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype
    )


def interpretable(value: Any) -> Any:
    """What stands for a `libdevice` function that was imported by name. Any other value stays as it is."""
    if isinstance(value, types.FunctionType) and value.__module__ in _MODULES:
        return functools.partial(_call, value.__name__)
    return value


@functools.cache
def _patches(module: types.ModuleType) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own functions, and what stands for them."""
    own = {name: value for name, value in vars(module).items() if interpretable(value) is not value}
    return own, {name: interpretable(value) for name, value in own.items()}


@contextlib.contextmanager
def patched_libdevice() -> Iterator[None]:
    modules = [sys.modules[name] for name in _MODULES if name in sys.modules]
    try:
        for module in modules:
            vars(module).update(_patches(module)[1])
        yield
    finally:
        for module in modules:
            vars(module).update(_patches(module)[0])
