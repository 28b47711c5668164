"""Telling where one step of a running program ends and the next begins."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._compat.torch_api import hide_from_dynamo, is_capturing
from .._compat.torch_watching import is_in_backward

_SEARCHES = 2
"""Of all objects, for an optimizer. Each takes some tens of milliseconds, so they end before the warm-up does."""


class Marker(NamedTuple):
    """The optimizer whose steps, or the model whose calls, part the program's steps."""

    name: str
    is_optimizer: bool
    device: torch.device

    def __str__(self) -> str:
        return f"{self.name}.step" if self.is_optimizer else self.name


def _has_optimizer() -> bool:
    return any(issubclass(kind, Optimizer) for kind in map(type, gc.get_objects()))


class Steps:
    """Of several optimizers the marker is the last to take its first step, since that one ends an iteration.

    Without an optimizer it is the model that is called most, as a pipeline's denoiser is.
    """

    def __init__(self, device_type: str, on_marker: Callable[[Marker], None], on_step: Callable[[], None]) -> None:
        self._device_type, self._on_marker, self._on_step = device_type, on_marker, on_step
        self._marker: tuple[int, int] | None = None
        """Its id and its thread's. Other threads may be in the middle of a step."""
        self._calls: dict[tuple[int, int] | None, int] = {}
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._stepping: set[int] = set()
        self._trains, self._searches = False, 0
        self._lock = threading.RLock()
        self._hooks = register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def note_call(self, model: nn.Module) -> None:
        if not self._trains and self._searches < _SEARCHES and torch.is_grad_enabled():
            self._searches += 1
            self._trains = _has_optimizer()  # whose step may come only after many calls
        if self._trains or self._is_capturing():
            return
        with self._lock:
            key = id(model), threading.get_ident()
            self._calls[key] = self._calls.get(key, 0) + 1
            if self._calls[key] > 2 * self._calls.get(self._marker, 0):
                self._choose(model, model.parameters())
            if key == self._marker:
                self._on_step()

    @hide_from_dynamo
    def _before(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._stepping.add(id(optimizer))

    @hide_from_dynamo
    def _after(self, optimizer: Optimizer, *arguments: Any) -> None:
        # A subclass that calls its base's `step` can run the hooks twice.
        if id(optimizer) not in self._stepping:
            return
        self._stepping.discard(id(optimizer))
        if is_in_backward() or self._is_capturing():
            return
        with self._lock:
            self._trains = True
            if id(optimizer) not in self._optimizers:
                self._optimizers[id(optimizer)] = optimizer
                self._choose(optimizer, (one for group in optimizer.param_groups for one in group["params"]))
            if (id(optimizer), threading.get_ident()) == self._marker:
                self._on_step()

    def _is_capturing(self) -> bool:
        return self._device_type != "cpu" and is_capturing(self._device_type)

    def _choose(self, marker: Optimizer | nn.Module, parameters: Iterable[torch.Tensor]) -> None:
        self._marker = id(marker), threading.get_ident()
        devices = (parameter.device for parameter in parameters if parameter.device.type == self._device_type)
        device = next(devices, torch.device(self._device_type))
        self._on_marker(Marker(type(marker).__name__, isinstance(marker, Optimizer), device))
