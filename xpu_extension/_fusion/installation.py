"""How one module gets a forward of ours, and where it keeps a fused one. Pickles hold these attributes' names."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from .._compat.torch_api import REPLICATE

STORED_NAME = "_xpu_extension_forward"
"""In case something else takes the name `forward`."""
_WRAPPED_BY_ACCELERATE = "_old_forward"
_OF_A_METHOD = "__wrapped__", "__name__", "__code__", "__self__", "__func__"


class InstanceForward:
    """A fused or a compiled forward."""

    stored_name = STORED_NAME
    own: Callable[..., Any] | None = None
    """The forward that the instance had before, if this one wraps it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # a cycle would keep a deleted model's memory

    def __getattr__(self, name: str) -> Any:
        """`inspect`, `torch.export` and libraries that wrap a forward take it for a method."""
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        module: Any = self.module()
        original = MethodType(type(module).forward, module)
        if name == "__func__":
            return _unbound(original.__func__, self.stored_name)
        return (self.own or original) if name == "__wrapped__" else getattr(original, name)


def _unbound(original: Callable[..., Any], stored_name: str) -> Callable[..., Any]:
    """It has no `__wrapped__`, so that a library that unwraps its own layers stops here."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        ours = module.__dict__.get(stored_name)
        return ours(*args, **kwargs) if ours else type(module).forward(module, *args, **kwargs)

    vars(forward).update({stored_name: None, "__signature__": inspect.signature(original)})
    return forward


def is_usual(module: nn.Module, forward: Any, stored_name: str = STORED_NAME) -> bool:
    """Whether it is the class's forward or the stored one. Libraries that unwrap a forward leave it bound anew."""
    if type(forward) is MethodType and forward.__self__ is module:
        return forward.__func__ is type(module).forward or hasattr(forward.__func__, stored_name)
    return forward is None or forward is module.__dict__.get(stored_name)


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than `fuse` has replaced the forward of this one instance."""
    return not is_usual(module, module.__dict__.get("forward"))


def slot_of(module: nn.Module) -> str | None:
    """The attribute through which a call reaches the class's forward."""
    if not has_own_forward(module):
        return "forward"
    wrapped = module.__dict__.get(_WRAPPED_BY_ACCELERATE)
    return _WRAPPED_BY_ACCELERATE if wrapped is not None and is_usual(module, wrapped) else None


def install(module: nn.Module, forward: Any) -> None:
    module.__dict__.update({slot_of(module) or "forward": forward, STORED_NAME: forward, REPLICATE: forward.replicate})


def uninstall(module: nn.Module) -> None:
    own = module.__dict__
    if STORED_NAME in own:
        if (slot := slot_of(module)) == _WRAPPED_BY_ACCELERATE:
            own[slot] = MethodType(type(module).forward, module)
        elif slot:
            own.pop(slot, None)
        if own.pop(STORED_NAME) is getattr(own.get(REPLICATE), "__self__", None):
            del own[REPLICATE]
