"""Where a module keeps its fused forward. Pickles hold the names of these attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from .._compat.torch_api import REPLICATE

STORED_NAME = "_xpu_extension_forward"
"""In case something else takes the name `forward`."""
_WRAPPED_BY_ACCELERATE = "_old_forward"


def _is_usual(module: nn.Module, forward: Any) -> bool:
    """Whether it is the class's forward or the fused one. Libraries that unwrap a forward leave it bound anew."""
    if type(forward) is MethodType and forward.__self__ is module:
        return forward.__func__ is type(module).forward or hasattr(forward.__func__, STORED_NAME)
    return forward is None or forward is module.__dict__.get(STORED_NAME)


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than `fuse` has replaced the forward of this one instance."""
    return not _is_usual(module, module.__dict__.get("forward"))


def slot_of(module: nn.Module) -> str | None:
    """The attribute through which a call reaches the class's forward."""
    if not has_own_forward(module):
        return "forward"
    wrapped = module.__dict__.get(_WRAPPED_BY_ACCELERATE)
    return _WRAPPED_BY_ACCELERATE if wrapped is not None and _is_usual(module, wrapped) else None


def install(module: nn.Module, forward: Any) -> None:
    module.__dict__.update({slot_of(module) or "forward": forward, STORED_NAME: forward, REPLICATE: forward.replicate})


def uninstall(module: nn.Module) -> None:
    own = module.__dict__
    if STORED_NAME in own:
        if (slot := slot_of(module)) == _WRAPPED_BY_ACCELERATE:
            own[slot] = MethodType(type(module).forward, module)
        elif slot:
            own.pop(slot, None)
        del own[STORED_NAME]
        own.pop(REPLICATE, None)


def unbound_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """It has no `__wrapped__`, so that a library that unwraps its own layers stops here."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fused = module.__dict__.get(STORED_NAME)
        return fused(*args, **kwargs) if fused else type(module).forward(module, *args, **kwargs)

    vars(forward).update({STORED_NAME: None, "__signature__": inspect.signature(original)})
    return forward
