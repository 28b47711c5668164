"""What a fused module has for its forward.

A pickled model refers to `FusedForward` by this module's path, with its two arguments and its method `replicate`. None
of those may change. The tracer is imported when it is first needed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._base.dtypes import FLOATS
from .._compat.torch_api import (
    REPLICATE,
    checkpoint_of,
    hide_from_dynamo,
    is_functorch_wrapper,
    is_plain_eager,
    saved_tensor_hooks,
)
from .._launchers.choice import Contexts
from .._runtime import blocks
from .installation import STORED_NAME, InstanceForward, install, slot_of, uninstall

if TYPE_CHECKING:
    from .program import Program

_MOST_PROGRAMS = 32
"""For one context. They differ in the attributes or sizes that the forward read, and each takes a millisecond."""

_FOR_CHANNELS_LAST = ["group_norm"], ["instance_norm"]

_first_passes: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()
"""For each checkpoint, which of the calls in it were fused."""
_recomputations: weakref.WeakKeyDictionary[Any, Iterator[bool]] = weakref.WeakKeyDictionary()


@functools.cache
def _type_of(device: torch.device) -> str:
    """`device.type` builds a new string each time."""
    return device.type


class FusedForward(InstanceForward):
    def __init__(self, module: nn.Module, excluded: tuple[str, ...]) -> None:
        super().__init__(module)
        self.excluded = excluded
        self.patterns: list[str] | None = None
        self._programs: dict[tuple[Any, ...], list[Program]] = {}
        self._latest: dict[int | None, Program] = {}
        """By the C++ launcher's number for the context."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module(), self.excluded)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module is None:
            raise ReferenceError("this fused forward's module was deleted. After copy.copy, call fuse on the copy.")
        # A compiler does better with the original ops.
        if not torch.compiler.is_compiling() and (program := self._choose(module, args, kwargs)):
            return program.run(module, args[0])
        return type(module).forward(module, *args, **kwargs)

    @hide_from_dynamo
    def _choose(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program | None:
        """Fused and unfused forwards save different tensors, so a recomputation repeats the first pass's choice."""
        x = args[0] if len(args) == 1 and not kwargs else None
        context = Contexts.of(x)
        if context is not None and self.patterns in _FOR_CHANNELS_LAST and x.is_contiguous():  # type: ignore[union-attr]
            return None
        program = self._latest.get(context)
        if program and module.__dict__.get(STORED_NAME) is self and program.is_ready(module, x):
            return program
        block, hooks = blocks.current(), saved_tensor_hooks()
        if hooks is None:
            found = "" if block.backend is None else self._find(module, args, kwargs)
            if context is not None and not isinstance(found, str):
                self._latest[context] = found
            return self._counted(block, module, found)
        checkpoint, is_recomputation = checkpoint_of(hooks)
        choices = [] if checkpoint is None else _first_passes.setdefault(checkpoint, [])
        if is_recomputation:
            was_fused = next(_recomputations.setdefault(hooks[0], iter(choices)), False)
            found = self._find(module, args, kwargs, insist=True) if was_fused else "its checkpoint began unfused"
            return self._counted(block, module, found)
        # Other libraries' checkpoints cannot be followed, and their backward pass may yet be inside a block.
        is_on = block.backend is not None or blocks.is_default(block)
        program = self._counted(block, module, self._find(module, args, kwargs)) if is_on else None
        choices.append(program is not None)
        return program

    def _find(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], insist: bool = False
    ) -> Program | str:
        """The program for the call, or the reason why there is none."""
        if len(args) != 1 or kwargs:
            return "called with keywords or further arguments"
        x = args[0]
        if type(x) is not Tensor or x.dtype not in FLOATS or x.is_meta or x.is_nested or x.layout is not torch.strided:
            return "not a plain floating-point tensor"
        if not (insist or is_plain_eager()) or is_functorch_wrapper(x):
            return "under a mode or a transform"
        if not insist and module.__dict__.get(STORED_NAME) is not self:
            return ""  # unfused, while something else still wraps this
        device_type = _type_of(device := x.device)
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        key = x.dtype, x.dim(), device, autocast, torch.is_grad_enabled()
        programs = self._programs.get(key, [])
        for program in programs:
            if program.holds_for(module, x):
                break
        else:
            if len(programs) >= _MOST_PROGRAMS:
                return "what its forward reads keeps changing"
            from .program import Context, Program

            program = Program(module, Context(*key), tuple(x.shape), self.excluded)
            self._programs[key] = [program, *programs]
        if not program.patterns:
            return program.failure or program.miss or "no pattern for this input"
        if program.surprised and not insist:
            return "a submodule's result or side effect was not foreseen"
        return program if insist or program.can_run(module) else "a submodule has hooks"

    def _counted(self, block: blocks.Block, module: nn.Module, found: Program | str) -> Program | None:
        if not isinstance(found, str):
            return found
        if found and block.backend is not None:
            from .forecast import forecast
            from .patterns import OVERLOADS

            if self.patterns is None:  # a copy's
                self.patterns = forecast(module, self.excluded).patterns
            for overload in {OVERLOADS[pattern] for pattern in self.patterns}:
                if overload in block.overloads:
                    block.unfused[overload, found] += 1
        return None

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and this forward would use the first device's weights."""
        module: Any = self.module()
        replica = getattr(type(module), REPLICATE)(module)
        is_reached = slot_of(replica) == "forward"
        uninstall(replica)
        if is_reached:
            install(replica, FusedForward(replica, self.excluded))
        return replica
