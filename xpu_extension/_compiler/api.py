"""`compile`, `uncompile` and `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import nn

from .._compat.torch_backends import offer_backend
from .._fusion.output_layer import vocabulary_of
from .forward import STORED_NAME, CompiledFunction, install, uninstall

if TYPE_CHECKING:
    from .explanation import Explanation

T = TypeVar("T", bound=Callable[..., Any])

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel

offer_backend("open_triton", f"{__package__}.capture:open_triton")


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    """A container has no forward, and a wrapper's `generate` calls the model inside it. TorchScript has no Python."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    if isinstance(module, _WRAPPERS) or (type(module).forward is nn.Module.forward and "forward" not in vars(module)):
        for child in module.children():
            yield from _entry_points(child)
    else:
        # Lightning calls this method, which need not call the module's own forward.
        for child in module.children() if hasattr(type(module), "training_step") else ():
            yield from _entry_points(child) if next(child.parameters(), None) is not None else ()
        vocabulary = vocabulary_of(module)
        for one in module.modules():
            # Where FSDP shards an output layer by itself, it is called between graphs, and Dynamo would pass it over.
            is_output_layer = isinstance(one, nn.Linear) and one.in_features < one.out_features == vocabulary
            if one is module or hasattr(type(one), "generate") or is_output_layer:
                yield one


def _compiled_function(model: object) -> CompiledFunction | None:
    """The one that a function or a method is, if any."""
    if not callable(model) or inspect.isclass(model):
        given = f"the class {model.__name__}" if inspect.isclass(model) else type(model).__name__
        raise TypeError(f"model must be a torch.nn.Module or a function, not {given}")
    function = model.__func__ if inspect.ismethod(model) else model
    return function if isinstance(function, CompiledFunction) else None


def _original(model: Any, compiled: CompiledFunction) -> Any:
    return compiled.function if model is compiled else MethodType(compiled.function, model.__self__)


def compile(model: T, *, defer_logits: bool | None = None) -> T:
    """Fuse whatever a model computes. A module changes in place and is returned. A function is wrapped.

    PyTorch captures its graphs at the first call, by the rules of `torch.compile`. No block is needed.

    Args:
        model: A module or a function.
        defer_logits: Whether an output layer leaves its logits unevaluated, for a cross entropy to take in chunks.
            None does so where they are large enough to gain, and True at any size.
    """
    if defer_logits is not None and not isinstance(defer_logits, bool):
        raise TypeError(f"defer_logits must be True, False or None, not {defer_logits!r}")
    if isinstance(model, nn.Module):
        for module in _entry_points(model):
            install(module, defer_logits)
        return model
    compiled = _compiled_function(model)
    return cast(T, CompiledFunction(_original(model, compiled) if compiled else model, defer_logits))


def uncompile(model: T) -> T:
    """Undo `compile`. Returns the module, or the function that was wrapped."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            uninstall(module)
    elif compiled := _compiled_function(model):
        compiled.is_on, compiled.captured = False, None
        return _original(model, compiled)
    return model


def explain(model: Callable[..., Any]) -> Explanation:
    """What `compile` has made of the model so far: its graphs and kernels, and what was not fused and why."""
    found: list[Any]
    if isinstance(model, nn.Module):
        found = [vars(module).get(STORED_NAME) for module in model.modules()]
    else:
        found = [_compiled_function(model)]
    from .explanation import Explanation

    return Explanation.of([one.captured for one in found if one and one.is_on])
