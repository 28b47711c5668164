"""What a compiled module has for its forward, and what a compiled function is.

A pickled model refers to `CompiledForward` by this module's path, with its two arguments and its method `replicate`.
None of those may change. Dynamo is imported when it is first needed.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._compat.torch_api import REPLICATE

if TYPE_CHECKING:
    from .function import Captured

STORED_NAME = "_xpu_extension_compiled"
"""In case something else takes the name `forward`."""
_OF_A_METHOD = "__wrapped__", "__name__", "__code__", "__self__", "__func__"


class CompiledForward:
    def __init__(self, module: nn.Module, own: Callable[..., Any] | None) -> None:
        """`own` is the forward that this one instance had, if any."""
        self.module, self.own = weakref.ref(module), own  # a cycle would keep a deleted model's memory
        self.captured: Captured | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledForward, (self.module(), None), {"own": self.own}

    def __getattr__(self, name: str) -> Any:
        """`inspect`, `torch.export` and libraries that wrap a forward take it for a method."""
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        module: Any = self.module()
        original = MethodType(type(module).forward, module)
        if name == "__func__":
            return _unbound(self, original.__func__)
        return original if name == "__wrapped__" else getattr(original, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module is None:
            raise ReferenceError("this compiled forward's module was deleted. After copy.copy, compile the copy.")
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or module.__dict__.get(STORED_NAME) is not self:
            return self.own(*args, **kwargs) if self.own else type(module).forward(module, *args, **kwargs)
        if self.captured is None:
            from .function import Captured, forward_of

            self.captured = Captured(_call if self.own else forward_of(type(module)))
        return self.captured(self.own or module, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and this forward would use the first device's weights."""
        module: Any = self.module()
        replica = getattr(self.own, "replicate", functools.partial(getattr(type(module), REPLICATE), module))()
        uninstall(replica)
        return replica


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _unbound(compiled: CompiledForward, original: Callable[..., Any]) -> Callable[..., Any]:
    """It has no `__wrapped__`, so that a library that unwraps its own layers stops here."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stored = module.__dict__.get(STORED_NAME) or (compiled if module is compiled.module() else None)
        return stored(*args, **kwargs) if stored else type(module).forward(module, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(original)
    return forward


def install(module: nn.Module) -> None:
    own = module.__dict__
    if STORED_NAME in own and own[STORED_NAME].module() is not module:
        uninstall(module)  # it came along with a shallow copy
    if STORED_NAME not in own:
        forward = CompiledForward(module, own.get("forward"))
        own.update({"forward": forward, STORED_NAME: forward, REPLICATE: forward.replicate})


def uninstall(module: nn.Module) -> None:
    own = module.__dict__
    if (forward := own.pop(STORED_NAME, None)) is None:
        return
    if own.get("forward") is forward:
        del own["forward"]
        own.update({"forward": forward.own} if forward.own else {})
    if getattr(own.get(REPLICATE), "__self__", None) is forward:
        del own[REPLICATE]
        own.update({REPLICATE: forward.own.replicate} if hasattr(forward.own, "replicate") else {})


class CompiledFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.is_on = function, True
        self.captured: Captured | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.function,)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_on:
            return self.function(*args, **kwargs)
        if self.captured is None:
            from .function import Captured

            self.captured = Captured(self.function)
        return self.captured(*args, **kwargs)
