"""What a fused module has for its forward.

A pickled model refers to `FusedForward` by this module's path, with its two arguments, its method `replicate` and the
three attributes that `install` sets. None of those may change.
"""

from __future__ import annotations

import weakref
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._dtypes import FLOATS
from .._private.torch_api import REPLICATE, hide_from_dynamo, is_plain_eager
from .graph import Context
from .program import Program, Surprise
from .tracing import STORED_NAME

_OF_A_METHOD = "__wrapped__", "__name__", "__code__"
_MOST_PROGRAMS = 16
"""For one context. They differ in the attributes or sizes that the forward read."""


class FusedForward:
    def __init__(self, module: nn.Module, excluded: tuple[str, ...]) -> None:
        self.module, self.excluded = weakref.ref(module), excluded  # a cycle would keep a deleted model's memory
        self._programs: dict[tuple[Any, ...], list[Program]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module(), self.excluded)

    def __getattr__(self, name: str) -> Any:
        """`inspect` and `torch.export` take it for the original method."""
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        module: Any = self.module()
        original = MethodType(type(module).forward, module)
        return original if name == "__wrapped__" else getattr(original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module is None:
            raise ReferenceError("this fused forward's module was deleted. After copy.copy, call fuse on the copy.")
        # A compiler does better with the original ops.
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            return self._call(module, args[0])
        return type(module).forward(module, *args, **kwargs)

    def _call(self, module: nn.Module, x: Any) -> Any:
        program = self._program(module, x)
        if program is not None:
            try:
                return program.run(module, x)
            except Surprise:
                program.steps = []
        return type(module).forward(module, x)

    @hide_from_dynamo
    def _program(self, module: nn.Module, x: Any) -> Program | None:
        if type(x) is not Tensor or x.dtype not in FLOATS or x.is_meta or x.is_nested or not is_plain_eager():
            return None
        if module.__dict__.get(STORED_NAME) is not self:
            return None  # unfused, while something else still wraps this
        device = x.device
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        key = x.dtype, x.dim(), device, autocast, torch.is_grad_enabled()
        programs = self._programs.get(key, [])
        for program in programs:
            if program.holds_for(module, x):
                break
        else:
            program = Program(module, Context(*key), tuple(x.shape), self.excluded)
            self._programs[key] = [program, *programs[: _MOST_PROGRAMS - 1]]
        return program if program.can_run(module) else None

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and this forward would use the first device's weights."""
        module: Any = self.module()
        replica = getattr(type(module), REPLICATE)(module)
        wraps_it = replica.__dict__.get("forward") is not self
        uninstall(replica)
        if not wraps_it:
            install(replica, self.excluded)
        return replica


def install(module: nn.Module, excluded: tuple[str, ...]) -> None:
    forward = FusedForward(module, excluded)
    module.__dict__.update({"forward": forward, STORED_NAME: forward, REPLICATE: forward.replicate})


def uninstall(module: nn.Module) -> None:
    own = module.__dict__
    if (forward := own.pop(STORED_NAME, None)) is not None:
        own.pop(REPLICATE, None)
        if own.get("forward") is forward:
            del own["forward"]
