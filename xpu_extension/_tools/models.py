"""Finding the outermost models of a running program, and fusing or compiling them."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

from .._compat import torch_watching
from .._compat.torch_api import hide_from_dynamo, is_fx_tracing, is_plain_eager
from .._compiler.api import compile, explain
from .._compiler.forward import STORED_NAME as COMPILED
from .._fusion.api import fuse, unfuse
from .._fusion.installation import STORED_NAME as FUSED
from .._fusion.installation import is_usual

Mode = Literal["block", "fuse", "compile"]

_STORED_NAMES = {"fuse": FUSED, "compile": COMPILED}


class _Thread(threading.local):
    is_in_model = False


def _only_holds_models(module: nn.Module) -> bool:
    """A loss, a transform, a metric or a wrapper for DDP. Any model that it calls is an outermost one."""
    is_metric = hasattr(type(module), "update") and hasattr(type(module), "compute")
    if is_metric or next(module.parameters(), None) is None:
        return True
    return any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules())


def _is_redirected(module: nn.Module) -> bool:
    """To get through DDP, Lightning puts `training_step` in the place of `forward` for one call."""
    return hasattr(type(module), "training_step") and not is_usual(module, vars(module).get("forward"), COMPILED)


class Models:
    """A model is a module with parameters on the device. It is outermost if no other model is calling it."""

    def __init__(self, device_type: str, mode: Mode) -> None:
        self.device_type, self.mode = device_type, mode
        self.on_call: Callable[[nn.Module], None] | None = None
        """Is told of each call of one, before it runs."""
        self.outcomes: Counter[tuple[str, str]] = Counter()
        """What became of them, by the name of the class."""
        self.has_own_changes = False
        """Whether the program has fused or compiled one itself."""
        self._is_on = False
        self._thread, self._lock = _Thread(), threading.RLock()
        # By id, since a module may define `__eq__`.
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._ours: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """Those that follow the switch."""
        self._changed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """Those that have been fused or compiled, if only for a while."""

    def watch(self) -> None:
        torch_watching.intercept_calls(self._enter, self._leave)

    def stop(self) -> None:
        torch_watching.stop_intercepting()

    def switch(self, is_on: bool) -> None:
        """Off, they run their original forwards. Compiled ones keep their graphs."""
        with self._lock:
            self._is_on = is_on
            for model in list(self._ours.values()):
                if is_on:
                    self._change(model)
                elif id(model) in self._changed:
                    self._restore(model)

    def graph_breaks(self) -> list[str]:
        notes = [note for model in list(self._changed.values()) for note in explain(model).notes]
        return [note for note in notes if note.startswith("Graph break")]

    @hide_from_dynamo
    def _enter(self, module: nn.Module) -> bool:
        is_known = id(module) in self._known
        if self._thread.is_in_model:
            if not is_known:
                torch_watching.exempt(module)
            return False
        # A checkpoint's second pass has to run what its first did.
        if torch_watching.is_in_backward() or _is_redirected(module):
            return False
        if not is_known and _only_holds_models(module):
            torch_watching.exempt(module)
            return False
        self._thread.is_in_model = True
        try:
            if (is_known or self._take(module)) and self.on_call:
                self.on_call(module)
        except BaseException:
            self._leave()
            raise
        return True

    @hide_from_dynamo
    def _leave(self) -> None:
        self._thread.is_in_model = False

    def _take(self, model: nn.Module) -> bool:
        """One that is being traced, or is on another device, is looked at again at its next call."""
        if not is_plain_eager() or is_fx_tracing():
            return False
        if not any(parameter.device.type == self.device_type for parameter in model.parameters()):
            return False
        with self._lock:
            if id(model) in self._known:
                return True
            parts = list(model.modules())
            for part in parts[1:]:
                if id(part) not in self._known:
                    torch_watching.exempt(part)
            ours = {id(part) for changed in list(self._changed.values()) for part in changed.modules()}
            own = {name for part in parts if id(part) not in ours for name in (FUSED, COMPILED) if name in vars(part)}
            self.has_own_changes |= bool(own)
            if self.mode != "block":
                self._adopt(model, _STORED_NAMES[self.mode] in own)
            self._known[id(model)] = model
        return True

    def _adopt(self, model: nn.Module, is_changed_already: bool) -> None:
        if torch_watching.is_torch_compiled(model):
            self.outcomes[type(model).__name__, "left to torch.compile"] += 1
        elif isinstance(model, torch.jit.ScriptModule):
            self.outcomes[type(model).__name__, "left to TorchScript"] += 1
        elif is_changed_already:
            self.outcomes[type(model).__name__, f"{self.mode}d already"] += 1
        else:
            self._ours[id(model)] = model
            if self._is_on:
                self._change(model)

    def _change(self, model: nn.Module) -> None:
        if self.mode == "compile":
            compile(model)
            outcome = "compiled"
        else:
            count = len(fuse(model))
            outcome = f"{count} module{'s' * (count != 1)} fused" if count else "nothing to fuse"
        if id(model) not in self._changed:
            self._changed[id(model)] = model
            self.outcomes[type(model).__name__, outcome] += 1

    def _restore(self, model: nn.Module) -> None:
        if self.mode == "fuse":
            unfuse(model)
            return
        for part in model.modules():
            if forward := vars(part).get(COMPILED):
                forward.is_on = False
