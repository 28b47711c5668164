"""The Python kernel registered for an op: find the call's plan, then replay it or fall back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from . import _blocks, _native
from ._backend import Backend, describe_device
from ._launchers.replay import Replay
from ._native import NativeKernel
from ._planning import Role, Signature
from ._private.torch_api import hide_from_dynamo, view_flags_reader, without_torch_function
from ._problems import StrictError, describe, warn_once
from .ops.plan import VECTOR_BYTES, Decline, Unsupported
from .ops.registry import Op

MAX_PLANS = 4096
"""For each op. A full cache starts afresh, since planning again is cheap and compiled kernels are kept."""

_TENSORS, _CONSTANT = Role.TENSORS, Role.CONSTANT
_default_dtype = torch.get_default_dtype


class Refusal(NamedTuple):
    reason: str
    problem: str | None = None
    """What strict mode raises, unless the call was declined on purpose."""


class Override:
    def __init__(self, op: Op, backend: Backend) -> None:
        self.name = op.overload
        self.backend = backend
        self.signature = Signature(op)
        self.plans: dict[tuple[Any, ...], Replay | Refusal] = {}
        self._view_flags = view_flags_reader(op.overload)

    def install(self, library: torch.library.Library) -> None:
        self.native = NativeKernel(self.signature, self.backend.dispatch_key)
        library.impl(self.name, self.call, self.backend.dispatch_key, allow_override=True)

    def forget_plans(self) -> None:
        self.plans.clear()

    @hide_from_dynamo
    def call(self, *args: Any, **kwargs: Any) -> Any:
        block = _blocks.current()
        if block.backend is not self.backend or self.name not in block.overloads or _native.state.falling_back:
            return self.native(args, kwargs)

        # A subclass must not see the questions asked of its tensors here.
        with without_torch_function():
            values = self.signature.complete(args, kwargs)
            key, inputs, words = self._read(values)
            replay = self.plans.get(key)
            if replay is None:
                replay = self._remember(key, values)

            budget = block.budget
            reason: str | None
            if isinstance(replay, Refusal):
                reason = replay.reason
                if block.strict and replay.problem:
                    block.report._count(self.name, reason)
                    self._raise_strict(replay.problem, args, kwargs)
            elif not (reason := replay.objection(words) or (budget.refusal(replay, inputs) if budget else None)):
                result = budget.run(replay, inputs, words) if budget else replay.run(inputs, words)
                block.report._count(self.name)
                return result
        block.report._count(self.name, reason)
        return self.native.fall_back(args, kwargs)

    def _read(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
        """The call's key, its inputs by slot, and for each of those its address or its value."""
        key: list[Any] = [_default_dtype()]
        inputs, words, view_flags = [], [], self._view_flags
        word: Any
        for role, value in zip(self.signature.roles, values, strict=False):
            if value is None:
                key.append(None)
            elif role is _CONSTANT:
                key += (type(value), tuple(value) if isinstance(value, list) else value)
            else:
                for item in value if role is _TENSORS else (value,):
                    if isinstance(item, torch.Tensor):
                        word, shape, device = item.data_ptr(), item.shape, item.device
                        aligned = word % VECTOR_BYTES == 0 if word else None
                        key += (item.dtype, shape, item.stride(), device, aligned, view_flags and view_flags(item))
                        if not shape and word and item.is_cpu and not self.backend.interpreted:
                            word = item.item()
                    else:
                        key.append(type(word := item))
                    inputs.append(item)
                    words.append(word)
                if role is _TENSORS:
                    key.append(len(value))
        return tuple(key), inputs, words

    def _remember(self, key: tuple[Any, ...], values: Sequence[Any]) -> Replay | Refusal:
        outcome: Replay | Refusal
        try:
            place = self.signature.place(values, self.backend.type)
            outcome = Replay(self.signature.plan(values, describe_device(place), place), place)
        except Exception as error:
            outcome = self.refusal_for(error)
        if len(self.plans) >= MAX_PLANS:
            self.forget_plans()
        self.plans[key] = outcome
        return outcome

    def refusal_for(self, error: Exception) -> Refusal:
        if isinstance(error, Decline):
            return Refusal(str(error), str(error) if isinstance(error, Unsupported) else None)
        cause = describe(error)
        warn_once(f"a kernel for {self.name} failed to build, so PyTorch's runs instead. {cause}", cause)
        return Refusal("kernel failed to build", f"its kernel failed to build. {cause}")

    def _raise_strict(self, problem: str, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        # An invalid call gets PyTorch's own error. Copies keep a valid one from changing its inputs.
        self.native.fall_back([arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args], kwargs)
        raise StrictError(f"xpu_extension: {self.name} cannot run on Triton: {problem}")
