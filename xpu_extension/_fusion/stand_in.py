"""What a traced forward gets for `self`: a read-only view of the module that notes every attribute it reads."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch

from .._private.torch_api import MODULE_STORES, SUBMODULES, without_torch_function
from .graph import Unrecognised
from .outside import Outside, is_constant
from .paths import joined, reader
from .purity import trusted

_ABSENT = object()


class Host(Protocol):
    guards: Guards

    def tensor(self, path: str, value: torch.Tensor) -> torch.Tensor: ...

    def call(self, path: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def tensor_summary(value: Any) -> Any:
    return (type(value), value.dtype, value.shape) if isinstance(value, torch.Tensor) else None


def _contents(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | dict) else None


class Guards:
    """The attributes that a trace depends on, by their path from the module."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._summaries: dict[str, tuple[str, Callable[[Any], Any], Any]] = {}
        self.outside = Outside()

    def same(self, path: str, value: Any) -> None:
        self._values[path] = value

    def alike(self, path: str, summary: Callable[[Any], Any], value: Any, key: str = "") -> None:
        self._summaries[path + key] = path, summary, summary(value)

    def compiled(self, traced: torch.nn.Module) -> Callable[[torch.nn.Module], bool]:
        read, expected = reader(traced, *self._values), tuple(self._values.values())
        summaries = [(reader(traced, path), *rest) for path, *rest in self._summaries.values()]
        outside = list(self.outside.variables.values())

        def hold(module: torch.nn.Module) -> bool:
            try:
                for get, summary, before in summaries:
                    if summary(get(module)) != before:
                        return False
                for look, before in outside:
                    if look() is not before:
                        return False
                return bool(read(module) == expected)
            except (AttributeError, KeyError, RuntimeError):
                return False

        return hold


class StandIn:
    """It claims the class of its target, which satisfies `isinstance` and `super()`."""

    def __init__(self, host: Host, target: Any, path: str) -> None:
        object.__setattr__(self, "_state", (host, target, path))

    @trusted
    def _find(self, name: str) -> Any:
        host, target, path = _state(self)
        where, kind = joined(path, name), type(target)
        if name == "__class__":
            host.guards.same(where, kind)
            return kind
        found = _ABSENT if name in getattr(target, "__dict__", ()) else inspect.getattr_static(kind, name, _ABSENT)
        if isinstance(found, FunctionType | property):
            host.guards.same(joined(path, f"__class__.{name}"), found)
            host.guards.alike(joined(path, "__dict__"), lambda own: name in own, target.__dict__, key=name)
            function = found if isinstance(found, FunctionType) else found.fget
            host.guards.outside.follow(name, function)
            return MethodType(found, self) if isinstance(found, FunctionType) else _Computed(found)
        value: Any = getattr(target, name, _ABSENT)
        if value is _ABSENT:
            host.guards.alike(joined(path, "__dict__"), lambda own: _holds(own, name), target.__dict__, key=name)
            raise AttributeError(f"{kind.__name__} has no attribute {name!r}")
        if isinstance(value, MethodType) and value.__self__ is target:
            host.guards.same(f"{where}.__func__", value.__func__)
            return MethodType(value.__func__, self)
        if name == SUBMODULES:
            host.guards.alike(where, _contents, value)
            return {key: _wrapped(host, child, joined(path, key)) for key, child in value.items()}
        return _wrapped(host, value, where)

    def __getattribute__(self, name: str) -> Any:
        found = StandIn._find(self, name)
        return found.getter.__get__(self) if type(found) is _Computed else found

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unrecognised(f"its forward sets {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        host, target, path = _state(self)
        if not isinstance(target, torch.nn.Module):
            raise Unrecognised(f"it calls {path}, which is no module")
        return host.call(path, target, args, kwargs)

    def __iter__(self) -> Any:
        return StandIn.__getattribute__(self, "__iter__")()

    def __len__(self) -> int:
        return int(StandIn.__getattribute__(self, "__len__")())

    def __getitem__(self, key: Any) -> Any:
        return StandIn.__getattribute__(self, "__getitem__")(key)

    def __bool__(self) -> bool:
        kind = type(_state(self)[1])
        if hasattr(kind, "__bool__") or hasattr(kind, "__len__"):
            raise Unrecognised("it tests the truth of an object")
        return True

    def __eq__(self, other: object) -> bool:
        raise Unrecognised("it compares objects")

    __hash__ = None  # type: ignore[assignment]


class _Computed:
    """A property, which has to run under the watch."""

    def __init__(self, getter: property) -> None:
        self.getter = getter


def _state(stand_in: StandIn) -> tuple[Host, Any, str]:
    return object.__getattribute__(stand_in, "_state")


def _holds(own: dict[str, Any], name: str) -> bool:
    return name in own or any(name in own.get(store, ()) for store in MODULE_STORES)


def _wrapped(host: Host, value: Any, path: str) -> Any:
    if isinstance(value, torch.Tensor):
        with without_torch_function():
            host.guards.alike(path, tensor_summary, value)
        return host.tensor(path, value)
    if isinstance(value, list) and is_constant(tuple(value)):
        host.guards.alike(path, _contents, value)
        return list(value)
    is_module = isinstance(value, torch.nn.Module)
    if is_constant(value) or (not is_module and (inspect.isroutine(value) or isinstance(value, functools.partial))):
        host.guards.same(path, value)
        host.guards.outside.follow(path, value)
        return value
    if not hasattr(value, "__dict__"):
        raise Unrecognised(f"it reads {path}, which can change unseen")
    host.guards.same(f"{path}.__class__", type(value))
    return StandIn(host, value, path)
