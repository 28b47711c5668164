"""The objects that a traced forward can reach: its module, globals, closures, and whatever hangs on those.

Each has a source, the expression that finds it at a later call, and each read of one becomes a guard. A function
written in Python is traced in turn. Of the others, only those named here and in operations.py may be called.
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._compat.torch_api import store_of
from .graph import Unrecognised
from .isolation import Globals, check_code, isolated
from .operations import FUNCTIONS
from .proxy import Target, is_plain, target_of, value_of

if TYPE_CHECKING:
    from .trace import Trace

_ABSENT = object()
_QUERIES = (
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_autocast_gpu_dtype, torch.get_autocast_cpu_dtype),
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype, torch.jit.is_tracing),
    *(torch.finfo, torch.promote_types, callable, issubclass),
)
"""They change nothing, so a guard can call them again."""
_CONTAINERS = list, tuple, dict, OrderedDict, set, frozenset, *map(type, ({}.keys(), {}.values(), {}.items()))
_READERS = {"len": len, "contains": operator.contains, "getitem": operator.getitem}
_UNIQUE = type, FunctionType, ModuleType, property, enum.Enum
"""Guarded by identity. Others are guarded by their class, so that no trace keeps a part of a model alive."""


def wrap(trace: Trace, value: Any, source: str, label: str) -> Any:
    """What the forward gets in place of `value`."""
    guards, kind = trace.guards, type(value)
    if issubclass(kind, torch.Tensor):
        return trace.recorder.stored(Object(trace, value, source, label))
    trace.reads.append((source, value))
    if is_plain(value):
        guards.require_same(source, value)
        return value
    if (known := trace.objects.get(id(value))) is not None:
        guards.require(f"{source} is {known.source}")
        return known.proxy
    if issubclass(kind, _UNIQUE) or (kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)):
        guards.require(f"{source} is {guards.name(value)}")
        source = guards.name(value)
    else:
        guards.require(f"type({source}) is {guards.name(kind)}")
    trace.objects[id(value)] = found = Object(trace, value, source, label)
    return found.proxy


def read(trace: Trace, function: Callable[..., Any], *args: Any, label: str = "a value") -> Any:
    """Calls a function without side effects on the real arguments, now and in the guards."""

    def source_of(value: Any) -> str:
        if type(value) is tuple:
            return f"({''.join(f'{source_of(item)}, ' for item in value)})"
        return target.source if (target := target_of(value)) else trace.guards.name(value)

    return wrap(trace, function(*value_of(args)), trace.guards.name(function) + source_of(args), label)


def _in_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _stored(value: Any, name: str) -> Any:
    """The attribute without a `__getattr__` or `__getattribute__` of the class's own. An enum's are harmless."""
    if isinstance(value, enum.Enum | enum.EnumMeta):
        return getattr(value, name, _ABSENT)
    lookups = (vars(base).get("__getattribute__") for base in type(value).__mro__)
    try:
        return next(lookup for lookup in lookups if type(lookup) is WrapperDescriptorType)(value, name)
    except AttributeError:
        return _ABSENT


class Object(Target):
    def __init__(self, trace: Trace, value: Any, source: str, label: str) -> None:
        super().__init__()
        self.trace, self.value, self.source, self.label = trace, value, source, label
        trace.cleanup.callback(vars(self).clear)  # it and its proxy are a cycle, which would keep the value alive

    def attribute(self, name: str) -> Any:
        value, kind, guards = self.value, type(self.value), self.trace.guards
        is_custom, fallback = type(kind.__getattribute__) is FunctionType, _in_class(kind, "__getattr__")
        if not is_custom and fallback is nn.Module.__getattr__ and (store := store_of(value, name)):
            classes = [guards.name(vars(base)) for base in kind.__mro__ if base not in nn.Module.__mro__]
            for names in (f"{self.source}.__dict__", *classes):
                guards.require(f"{name!r} not in {names}")
            return wrap(self.trace, getattr(value, name), f"{self.source}.{store}[{name!r}]", name)
        try:
            return self.of_class("__getattribute__")(self.proxy, name) if is_custom else self.ordinary(name)
        except AttributeError:
            if fallback is _ABSENT:
                raise
        return self.of_class("__getattr__")(self.proxy, name)

    def ordinary(self, name: str) -> Any:
        """What `object.__getattribute__` finds. The guard repeats the lookup, so that may run no Python."""
        value, guards, found = self.value, self.trace.guards, _in_class(type(self.value), name)
        if type(found) is property:
            return self.of_class(name).fget(self.proxy)
        if isinstance(value, _CONTAINERS) and name in ("get", "keys", "values", "items", "index", "count"):
            return functools.partial(self._read_items, found)
        own = vars(value) if isinstance(value, ModuleType) else {}
        descriptors = found, _in_class(value, name) if isinstance(value, type) else None
        computed = any(type(_in_class(type(one), "__get__")) is FunctionType for one in descriptors)
        computed |= ("__getattr__" in own and name not in own) or _stored(value, "__class__") is not type(value)
        if computed and not isinstance(value, enum.Enum | enum.EnumMeta):
            raise Unrecognised(f"it reads {self.label}.{name}, which is computed")
        result, source = _stored(value, name), f"{guards.name(_stored)}({self.source}, {name!r})"
        if result is _ABSENT:
            guards.require(f"{source} is {guards.name(_ABSENT)}")
            raise AttributeError(name)
        if type(type(value).__getattribute__) is not FunctionType:
            source = guards.attribute(self.source, name)
        return wrap(self.trace, result, source, name)

    def of_class(self, name: str, after: type | None = None) -> Any:
        """As Python finds a special method, or `super` any."""
        bases, guards = type(self.value).__mro__, self.trace.guards
        for base in bases[bases.index(after) + 1 if after else 0 :]:
            names = guards.name(vars(base))
            if name in vars(base):
                return wrap(self.trace, vars(base)[name], f"{names}[{name!r}]", name)
            guards.require(f"{name!r} not in {names}")
        raise AttributeError(name)

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, method = self.value, _in_class(type(self.value), f"__{name}__")
        if name == "call":
            return self._called(method)(*args, **kwargs)
        if type(method) is FunctionType and name not in ("setattr", "delattr"):
            return self.of_class(f"__{name}__")(self.proxy, *args)
        if name == "bool" and method is _ABSENT:
            return _in_class(type(value), "__len__") is _ABSENT or len(self.proxy) > 0
        if name in ("eq", "ne") and type(_in_class(type(value), "__eq__")) is WrapperDescriptorType:
            return read(self.trace, method, self.proxy, *args)
        if name in _READERS and isinstance(value, _CONTAINERS):
            return self._read_items(_READERS[name], *args)
        if name == "iter" and isinstance(value, _CONTAINERS):
            items = self._read_items(tuple)
            return (items[index] for index in range(len(items)))
        return super().special(name, args, kwargs)

    def _read_items(self, function: Any, *args: Any) -> Any:
        if type(function) is FunctionType or hasattr(self.value, "__missing__"):
            raise Unrecognised(f"it reads {self.label}, whose items are computed")
        return read(self.trace, function, self.proxy, *args, label=f"an item of {self.label}")

    def _called(self, method: Any) -> Callable[..., Any]:
        value, proxy, trace = self.value, self.proxy, self.trace
        if id(value) in FUNCTIONS:
            return functools.partial(trace.recorder.record, FUNCTIONS[id(value)], value)
        if id(value) in _BUILTINS:
            return functools.partial(_BUILTINS[id(value)], trace)
        if id(value) in map(id, _QUERIES):
            trace.recorder.require_callers_autocast(self.label)
            return functools.partial(read, trace, value)
        if type(value) is FunctionType:
            return self._isolated()
        if type(value) is MethodType:
            return functools.partial(proxy.__func__, proxy.__self__)
        if type(value) is functools.partial:
            return functools.partial(proxy.func, *proxy.args, **proxy.keywords)
        if isinstance(value, nn.Module):
            return functools.partial(trace.call_module, self)
        if type(method) is FunctionType and not isinstance(value, type):
            return functools.partial(self.of_class("__call__"), proxy)
        raise Unrecognised(f"it calls {self.label}")

    def _isolated(self) -> FunctionType:
        trace, function, name = self.trace, self.value, self.trace.guards.name
        code = function.__code__
        trace.guards.require(f"{self.source}.__code__ is {name(code)}")
        trace.identity_tests |= check_code(code)

        def find_global(key: str) -> Any:
            names = function.__globals__
            if key not in names:
                trace.guards.require(f"{key!r} not in {name(names)}")
                names = function.__builtins__
            return wrap(trace, names[key], f"{name(names)}[{key!r}]", key)

        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        copy = isolated(
            code, find_global, [wrap(trace, c.cell_contents, f"{name(c)}.cell_contents", n) for n, c in cells]
        )
        copy.__defaults__ = function.__defaults__ and tuple(self.proxy.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__ and dict(self.proxy.__kwdefaults__)
        return copy


class _Super(Target):
    label = "super()"

    def __init__(self, trace: Trace, *args: Any) -> None:
        super().__init__()
        if not args:
            frame = next(
                frame for frame, _ in traceback.walk_stack(sys._getframe()) if type(frame.f_globals) is Globals
            )
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        self._after, self._instance = value_of(args[0]), target_of(args[1])

    def attribute(self, name: str) -> Any:
        found = self._instance.of_class(name, self._after)
        if type(value_of(found)) is FunctionType or name == "__getattribute__":
            return functools.partial(found, self._instance.proxy)
        return super().attribute(name)


def _getattr(trace: Trace, value: Any, name: str, default: Any = _ABSENT) -> Any:
    try:
        return getattr(value if target_of(value) else value_of(value), name)
    except AttributeError:
        if default is _ABSENT:
            raise
        return default


def _isinstance(trace: Trace, value: Any, classes: Any) -> Any:
    target = target_of(value)
    if target and not hasattr(target, "value"):
        return read(trace, issubclass, value.__class__, classes)
    return read(trace, isinstance, value, classes)


def _type(trace: Trace, value: Any) -> Any:
    target = target_of(value)
    return value.__class__ if target and not hasattr(target, "value") else read(trace, type, value)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(getattr): _getattr,
    id(hasattr): lambda trace, value, name: _getattr(trace, value, name, trace) is not trace,
    id(isinstance): _isinstance,
    id(type): _type,
    id(super): lambda trace, *args: _Super(trace, *args).proxy,
    id(object.__getattribute__): lambda trace, value, name: target_of(value).ordinary(name),
    id(torch.autocast): lambda trace, *args, **kwargs: trace.recorder.autocast_off(*args, **kwargs),
    id(torch.cuda.amp.autocast): lambda trace, enabled=True: trace.recorder.autocast_off("cuda", enabled=enabled),
}
