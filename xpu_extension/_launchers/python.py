"""The Python launcher: the kernel registered for an op finds the call's plan, then replays it or falls back."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .._base.errors import StrictError
from .._compat.torch_api import hide_from_dynamo, without_torch_function
from .._runtime.backend import Backend
from .._runtime.blocks import Block, current
from .._runtime.refusal import OUT_OF_MEMORY, UNCOUNTED, Lifetime, Refusal, refusal_for
from .._runtime.report import Totals
from .._runtime.selection import Selection
from .._runtime.signature import MAX_GRAPH_PLANS, MAX_PLANS, Input, Signature
from ..ops import OPS
from ..ops.core.plan import Plan
from ..ops.core.registry import Op, op_for
from .choice import GraphPlanner, GraphRunner
from .functions import call_function
from .kernels import prepare_call
from .keys import graph_key, key_readers
from .native import NativeKernel, standing_aside, state
from .replay import Replay, build_replay
from .schedule import schedule
from .shortcuts import Shortcut

_default_dtype = torch.get_default_dtype
_apply = getattr(operator, "call", lambda function, value: function(value))


class PythonLauncher:
    name = "python"

    def __init__(self, backend: Backend) -> None:
        self.backend, self.screens = backend, backend.interpreted
        self.overrides: dict[str, Override] = {}
        self.transient_failures: list[tuple[Override, Hashable]] = []
        self.after_hit: Callable[[], None] | None = None
        """While it stands in for the C++ launcher, what hands over to that one once it is built."""
        self._warned = False

    def install(self, ops: Sequence[Op], shortcuts: Sequence[Shortcut], library: torch.library.Library) -> None:
        # The dispatcher warns of the first override only. Changing the filters each time would repeat other warnings.
        with contextlib.ExitStack() as stack:
            if not self._warned:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Warning only once for all operators", UserWarning)
            for op in ops:
                self.update(op.overload)
                self.overrides[op.overload].install(library)
        for shortcut in shortcuts:
            shortcut.install(library, self.backend)
        self._warned |= library.ns == "aten"

    def update(self, overload: str) -> None:
        if overload not in self.overrides:
            self.overrides[overload] = Override(OPS[overload], self)
        self.overrides[overload].follow(op_for(overload, self.backend.type))

    def attach(self, block: Block) -> Totals:
        while self.transient_failures:
            with contextlib.suppress(IndexError):  # another thread took the last one
                override, key = self.transient_failures.pop()
                override.forget_plan(key)
        block.counts, block.launcher = defaultdict(int), self
        return block.counts.copy

    def set_default(self, block: Block) -> None:
        """The overrides read it from `current`."""

    def graph_runner(self, planner: GraphPlanner) -> GraphRunner:
        return _GraphRunner(planner)


class _GraphRunner:
    def __init__(self, planner: GraphPlanner) -> None:
        self._planner = planner
        self._entries: dict[Hashable, tuple[Any, Replay | None]] = {}

    def __call__(self, inputs: list[Any]) -> tuple[Any, list[Any] | None]:
        if (key := graph_key(inputs)) is None:
            return None, None
        note, replay = self._entries.get(key) or self._plan(key, inputs)
        return note, replay and replay(inputs)

    def _plan(self, key: Hashable, inputs: list[Any]) -> tuple[Any, Replay | None]:
        note, plan, place = self._planner(inputs)
        tensors = [Input(0, item, value) for item, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        if len(self._entries) >= MAX_GRAPH_PLANS:
            self._entries.clear()
        self._entries[key] = entry = note, build_replay(schedule(plan), place, tensors, [None]) if plan else None
        return entry


class _Served(NamedTuple):
    replay: Replay
    elements: int
    """In its largest tensor."""


def _within_override(plan: Plan, replay: Replay) -> Replay:
    """The ops that the plan calls stay native, and PyTorch gets the call if there is no memory to spare."""
    if not (plan.calls or plan.needs_spare_memory):
        return replay
    needs_spare_memory = plan.needs_spare_memory

    def scoped(*values: Any) -> Any:
        try:
            with standing_aside():
                return replay(*values)
        except torch.OutOfMemoryError:
            if not needs_spare_memory:
                raise
        return OUT_OF_MEMORY

    return scoped


class Override:
    def __init__(self, op: Op, launcher: PythonLauncher) -> None:
        self.name = op.overload
        self.launcher, self.backend = launcher, launcher.backend
        self._without_block = None
        if op.standalone and not self.backend.interpreted:
            self._without_block = Block(self.backend, Selection(frozenset([self.name])))
            launcher.attach(self._without_block)
        self._op: Op | None = None
        self._plans: dict[Hashable, _Served | Refusal] = {}
        self.follow(op)

    def follow(self, op: Op | None) -> None:
        """None passes every call on."""
        if op is not None and op is not self._op:
            self.signature = Signature(op)
            self._readers = key_readers(self.signature)
            self.forget_plans()
        self._op = op

    def install(self, library: torch.library.Library) -> None:
        self.native = NativeKernel(self.signature, self.backend.dispatch_key)
        library.impl(self.name, self._call, self.backend.dispatch_key, allow_override=True)

    def plan_count(self) -> int:
        return len(self._plans)

    def forget_plan(self, key: Hashable) -> None:
        self._plans.pop(key, None)

    def forget_plans(self) -> None:
        self._plans.clear()

    @hide_from_dynamo
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        deciding = current()
        block = deciding if deciding.launcher is self.launcher else self._without_block
        if block is None or self._op is None or state.falling_back:
            return self.native(args, kwargs)
        if self.name not in block.overloads:
            return self.native(args, kwargs) if self._op.screen else self.native.fall_back(args, kwargs)
        if self._op.function:
            with standing_aside():
                outcome = call_function(self.signature, self.signature.complete(args, kwargs))
            if type(outcome) is Refusal:
                return self._fall_back(block, outcome, args, kwargs)
            block.counts[self.name] += 1
            return outcome
        values = self.signature.complete(args, kwargs) if kwargs else args
        key = (_default_dtype(), *map(_apply, self._readers, values))
        found = self._plans.get(key) or self._plan(key, self.signature.complete(args, kwargs))
        if type(found) is Refusal and found.jobs and (not block.background or all([job.done() for job in found.jobs])):
            found = self._plan(key, self.signature.complete(args, kwargs))
        if type(found) is not _Served:
            return self._fall_back(block, found, args, kwargs)  # type: ignore[arg-type]
        if block.checker:
            with standing_aside():
                judge = block.checker.prepare(self.signature, self.signature.complete(args, kwargs))
        result = found[0](*values) if block.budget is None else block.budget.run(*found, values)
        if type(result) is str:
            return self._fall_back(block, Refusal(result, None), args, kwargs)
        block.counts[self.name] += 1
        if block.checker:
            with standing_aside():
                judge(result)
        if after_hit := self.launcher.after_hit:
            after_hit()
        return result

    def _plan(self, key: Hashable, values: Sequence[Any]) -> _Served | Refusal:
        outcome: _Served | Refusal
        try:
            with without_torch_function():
                scheduled, place = prepare_call(self.signature, values, self.backend.type)
                plan, inputs = scheduled.plan, self.signature.inputs(values)
                sizes = [value.numel() for *_, value in inputs if isinstance(value, torch.Tensor)]
                elements = max(sizes + [buffer.numel for buffer in plan.buffers])
                replay = build_replay(scheduled, place, inputs, self.signature.defaults)
                outcome = _Served(_within_override(plan, replay), elements)
        except Exception as error:
            outcome = refusal_for(self.signature.op, error)
        if len(self._plans) >= MAX_PLANS:
            self.forget_plans()
        self._plans[key] = outcome
        if type(outcome) is Refusal and outcome.lifetime is Lifetime.UNTIL_NEXT_BLOCK:
            self.launcher.transient_failures.append((self, key))
        return outcome

    def _fall_back(self, block: Block, refusal: Refusal, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if refusal is UNCOUNTED:
            return self.native(args, kwargs)
        block.counts[self.name, refusal.reason] += 1
        if block.strict and refusal.strict_error:
            # An invalid call gets PyTorch's own error. Copies keep a valid one from changing its inputs.
            self.native.fall_back(args, kwargs, on_copies=True)
            raise StrictError(refusal.strict_error)
        return self.native.fall_back(args, kwargs)
