"""`compile`, `uncompile` and `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import nn

from .forward import STORED_NAME, CompiledFunction, install, uninstall

if TYPE_CHECKING:
    from .explanation import Explanation

T = TypeVar("T", bound=Callable[..., Any])


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    """A container has no forward, and a wrapper's `generate` calls the model inside it."""
    if type(module).forward is nn.Module.forward and "forward" not in module.__dict__:
        for child in module.children():
            yield from _entry_points(child)
    else:
        yield from [one for one in module.modules() if one is module or hasattr(type(one), "generate")]


def compile(model: T) -> T:
    """Fuse whatever a model computes. A module changes in place and is returned. A function is wrapped.

    PyTorch captures its graphs at the first call, by the rules of `torch.compile`. No block is needed.
    """
    if isinstance(model, nn.Module):
        for module in _entry_points(model):
            install(module)
        return model
    if not callable(model) or inspect.isclass(model):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {_described(model)}")
    return cast(T, CompiledFunction(model.function if isinstance(model, CompiledFunction) else model))


def uncompile(model: T) -> T:
    """Undo `compile`. Returns the module, or the function that was wrapped."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            uninstall(module)
    elif isinstance(model, CompiledFunction):
        model.is_on = False
        return cast(T, model.function)
    elif not callable(model) or inspect.isclass(model):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {_described(model)}")
    return model


def explain(model: Callable[..., Any]) -> Explanation:
    """What `compile` has made of the model so far: its graphs and kernels, and what was not fused and why."""
    from .explanation import Explanation

    if isinstance(model, nn.Module):
        found = [module.__dict__[STORED_NAME] for module in model.modules() if STORED_NAME in module.__dict__]
    elif callable(model) and not inspect.isclass(model):
        found = [one for one in (getattr(model, "__func__", model),) if isinstance(one, CompiledFunction) and one.is_on]
    else:
        raise TypeError(f"model must be a torch.nn.Module or a function, not {_described(model)}")
    return Explanation.of([one.captured for one in found])


def _described(value: object) -> str:
    return f"the class {value.__name__}" if inspect.isclass(value) else type(value).__name__
