"""What a compiled module has for its forward, and what a compiled function is.

A pickle refers to `CompiledForward` and `CompiledFunction` by this module's path, with their arguments, their state and
the method `replicate`. None of those may change. Dynamo is imported when it is first needed.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._compat.torch_api import REPLICATE, hide_from_dynamo
from .._fusion.installation import InstanceForward, is_usual

if TYPE_CHECKING:
    from .function import Captured

STORED_NAME = "_xpu_extension_compiled"
"""In case something else takes the name `forward`."""


@hide_from_dynamo
def _captured(function: Callable[..., Any] | type[nn.Module], defer_logits: bool | None) -> Captured:
    from .function import Captured, forward_of

    return Captured(forward_of(function) if isinstance(function, type) else function, defer_logits)


class CompiledForward(InstanceForward):
    stored_name = STORED_NAME
    defer_logits: bool | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.own, self.is_on = None, True
        self.captured: Captured | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            CompiledForward,
            (self.module(),),
            {"own": self.own, "is_on": self.is_on, "defer_logits": self.defer_logits},
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module is None:
            raise ReferenceError("this compiled forward's module was deleted. After copy.copy, compile the copy.")
        if torch.compiler.is_dynamo_compiling() or not self.is_on:
            return self.own(*args, **kwargs) if self.own else type(module).forward(module, *args, **kwargs)
        if self.captured is None:
            self.captured = _captured(type(module), self.defer_logits)
        return self.captured(module, self.own, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and this forward would use the first device's weights."""
        module: Any = self.module()
        replica = getattr(type(module), REPLICATE)(module)
        uninstall(replica)
        if isinstance(self.own, InstanceForward):
            del replica.forward
        return replica


def install(module: nn.Module, defer_logits: bool | None) -> None:
    own = module.__dict__
    known = own.get(STORED_NAME)
    if known and own.get("forward") is not known and is_usual(module, own.get("forward"), STORED_NAME):
        uninstall(module)  # a library has unwrapped it
    elif known and known.module() is not module:
        uninstall(module)  # it came along with a shallow copy
    if STORED_NAME not in own:
        forward = CompiledForward(module)
        forward.own = None if is_usual(module, own.get("forward"), STORED_NAME) else own["forward"]
        own.update({"forward": forward, STORED_NAME: forward, REPLICATE: forward.replicate})
    forward = own[STORED_NAME]
    if forward.defer_logits is not defer_logits:
        forward.defer_logits, forward.captured = defer_logits, None
    forward.is_on = True


def uninstall(module: nn.Module) -> None:
    """A forward that something else has wrapped since has to stay, and is turned off."""
    own = module.__dict__
    if (forward := own.get(STORED_NAME)) is None:
        return
    if forward.module() is module:
        forward.is_on, forward.captured = False, None
        if not is_usual(module, own.get("forward"), STORED_NAME):
            return
    current = own.get("forward")
    for name in ("forward", STORED_NAME, REPLICATE):
        own.pop(name, None)
    # A library that has put the class's forward back has taken its own wrapper off too.
    if forward.own and getattr(current, "__func__", None) is not type(module).forward:
        own["forward"] = forward.own
    if isinstance(forward.own, InstanceForward):
        own[REPLICATE] = forward.own.replicate


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], defer_logits: bool | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.defer_logits, self.is_on = function, defer_logits, True
        self.captured: Captured | None = None

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function cannot be pickled, since this has taken its name."""
        name = vars(self).get("__qualname__")
        with suppress(AttributeError, ImportError, ValueError):
            if name and pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return CompiledFunction, (self.function, self.defer_logits), {"is_on": self.is_on}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self.is_on:
            return self.function(*args, **kwargs)
        if self.captured is None:
            self.captured = _captured(self.function, self.defer_logits)
        return self.captured(*args, **kwargs)
