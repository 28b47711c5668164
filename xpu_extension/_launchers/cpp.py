"""The Python side of the C++ launcher: it plans the calls that the launcher has not seen, and reads its counts."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from .._base.errors import StrictError
from .._compat.torch_api import THREAD_STATE_KEY, destroy_with, hide_from_dynamo, overload_of, without_torch_function
from .._runtime.backend import Backend
from .._runtime.blocks import Block, current
from .._runtime.refusal import DETERMINISTIC, OUT_OF_MEMORY, OUT_OF_RANGE, OVERLAP, UNCOUNTED, Refusal, refusal_for
from .._runtime.report import Outcome, Totals
from .._runtime.signature import MAX_GRAPH_PLANS, MAX_PLANS, Signature
from ..ops import OPS
from ..ops.core.registry import Op, op_for
from .choice import Contexts, GraphPlanner, GraphRunner
from .cuda_driver import CudaDriver
from .functions import call_function
from .gradients import GRADIENTS, Gradient
from .kernels import prepare_call
from .packing import pack
from .python import PythonLauncher
from .schedule import schedule
from .shortcuts import Shortcut

# `Means` in csrc/override.h.
_NOTHING, _PLANS, _FUNCTION = range(3)
# Outcomes kept back for ops, whatever number of reasons users' planners give.
_RESERVED_OUTCOMES = 1024
# In the order of `Outcomes` in csrc/override.h, after the hit.
_GUARDS = OUT_OF_RANGE, OVERLAP, DETERMINISTIC, OUT_OF_MEMORY

Answer = tuple[int, Any, str | None, int]
"""The outcome's number, the packed plan if there is one, what strict mode raises, and a `Lifetime`."""


class CppLauncher:
    name = "cpp"
    screens = True

    def __init__(self, backend: Backend, module: ModuleType, driver: CudaDriver) -> None:
        self.backend, self._module, self._driver = backend, module, driver
        self._outcomes: dict[Outcome, int] = {}
        self._numbered: list[Outcome] = []
        self._lock = threading.Lock()
        self._hits = functools.lru_cache(maxsize=64)(lambda overloads: list(map(self._number, overloads)))
        module.connect(THREAD_STATE_KEY, vars(Block)["closed"], vars(Block)["cpp_state"], StrictError)
        Contexts.of = module.plain_context
        self.overrides: dict[str, Any] = {}
        self._followed: dict[str, Op | None] = {}
        self._gradient, self._shortcut = functools.cache(self._new_gradient), functools.cache(self._new_shortcut)

    def install(
        self,
        ops: Sequence[Op],
        shortcuts: Sequence[Shortcut],
        library: torch.library.Library,
        over: PythonLauncher | None = None,
    ) -> None:
        """`over` has these ops installed now, and other threads may be running them."""
        ops = [op for op in ops if op.overload in OPS] if over else ops  # a user's may have gone since
        for op in ops:
            if op is not self._followed.get(op.overload):
                self.update(op.overload)
        names = [op.overload for op in ops]
        nodes = {GRADIENTS[name]: self._gradient(name) for name in names if name in GRADIENTS}
        installed = self._module.Installed(
            [self.overrides[name] for name in names],
            list(nodes.values()),
            list(map(self._shortcut, shortcuts)),
            [over.overrides[name].native.kernel for name in names] if over else [],
        )
        destroy_with(library, installed.destroy)
        for gradient, node in nodes.items():
            gradient.cpp_calls.append(call := node.call)
            destroy_with(library, functools.partial(gradient.cpp_calls.remove, call))

    def update(self, overload: str) -> None:
        if overload not in self.overrides:
            self.overrides[overload] = self._override(Signature(OPS[overload]))
        op = op_for(overload, self.backend.type)
        if op is self._followed.get(overload):
            return
        self._followed[overload] = op
        if op is None:
            self.overrides[overload].follow(_NOTHING, [], None, None, None)
            return
        signature = Signature(op)
        means, method = (_FUNCTION, self._call) if op.function else (_PLANS, self._plan)
        decide = functools.partial(method, signature, self._number(overload))
        check = functools.partial(_prepare_check, signature)
        screen = op.screen._replace(least_work=0) if op.screen and self.backend.interpreted else op.screen
        self.overrides[overload].follow(means, signature.roles, decide, check, screen)

    def attach(self, block: Block) -> Totals:
        listed, inverted = self._hits(block.overloads.listed), block.overloads.inverted
        options = block.strict, block.checker is not None, block.background
        block.cpp_state = self._module.new_block(listed, inverted, *options)
        return functools.partial(self._totals, block.cpp_state)

    def set_default(self, block: Block) -> None:
        self._module.set_default(block.cpp_state)

    def graph_runner(self, planner: GraphPlanner) -> GraphRunner:
        def plan(inputs: list[Any]) -> tuple[Any, Any]:
            note, plan, place = planner(inputs)
            return note, plan and pack(schedule(plan), place, self._driver)

        run = self._module.GraphRunner(self.backend.type, self._driver.addresses, MAX_GRAPH_PLANS).run
        return lambda inputs: run(inputs, plan)

    def _totals(self, state: object) -> dict[Outcome, int]:
        return {self._numbered[number]: count for number, count in self._module.counts(state, len(self._numbered))}

    def _number(self, outcome: Outcome) -> int:
        with self._lock:
            if outcome not in self._outcomes:
                if len(self._numbered) == self._module.MAX_OUTCOMES:
                    raise RuntimeError("xpu_extension: too many ops and fallback reasons")
                self._outcomes[outcome] = len(self._numbered)
                self._numbered.append(outcome)
            return self._outcomes[outcome]

    def _override(self, signature: Signature) -> Any:
        name = signature.op.overload
        outcomes = [self._number(name), *[self._number((name, reason)) for reason in _GUARDS]]
        without_block = None
        if signature.op.standalone and not self.backend.interpreted:
            without_block = self._module.new_block(outcomes[:1], False, False, False, False)
        return self._module.Override(
            *(signature.overload, self.backend.type, self._driver.addresses),
            *(len(signature.roles), outcomes, MAX_PLANS, without_block),
        )

    def _new_gradient(self, overload: str) -> Any:
        gradient = GRADIENTS[overload]
        functions = functools.partial(_save, gradient), functools.partial(_differentiate, gradient)
        return self._module.Gradient(
            self.overrides[overload], gradient.backward, gradient.differentiable, gradient.kept, *functions
        )

    def _new_shortcut(self, shortcut: Shortcut) -> Any:
        self.update(shortcut.overload)
        has_check = self.backend.interpreted and shortcut.is_valid_on_cpu
        return self._module.Shortcut(
            overload_of("aten", shortcut.composite),
            self.overrides[shortcut.overload],
            functools.partial(_apply, shortcut.arguments),
            functools.partial(_apply, shortcut.is_valid_on_cpu) if has_check else None,
        )

    @hide_from_dynamo
    def _plan(self, signature: Signature, hit: int, values: Sequence[Any]) -> Answer:
        try:
            with without_torch_function():
                scheduled, place = prepare_call(signature, values, self.backend.type)
            return hit, pack(scheduled, place, self._driver), None, 0
        except Exception as error:
            return self._refused(signature, refusal_for(signature.op, error))

    @hide_from_dynamo
    def _call(self, signature: Signature, hit: int, values: Sequence[Any]) -> Answer:
        """With the function's results in place of a plan."""
        result = call_function(signature, values)
        return self._refused(signature, result) if type(result) is Refusal else (hit, result, None, 0)

    def _refused(self, signature: Signature, refusal: Refusal) -> Answer:
        if refusal is UNCOUNTED:
            return self._module.UNCOUNTED, None, None, 0
        for job in refusal.jobs:
            job.add_done_callback(lambda _: self._module.note_compilation())
        outcome = signature.op.overload, refusal.reason
        if outcome not in self._outcomes and len(self._outcomes) >= self._module.MAX_OUTCOMES - _RESERVED_OUTCOMES:
            outcome = signature.op.overload, "other reasons"
        return self._number(outcome), None, refusal.strict_error, refusal.lifetime


@hide_from_dynamo
def _apply(function: Any, values: Sequence[Any], *_: Any) -> Any:
    with without_torch_function():
        return function(*values)


@hide_from_dynamo
def _save(gradient: Gradient, inputs: Sequence[Any], results: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    with without_torch_function():
        return gradient.save([getattr(value, "requires_grad", False) for value in inputs], inputs, results)


@hide_from_dynamo
def _differentiate(gradient: Gradient, *values: Any) -> Sequence[torch.Tensor | None]:
    return gradient.differentiate(*values)


@hide_from_dynamo
def _prepare_check(signature: Signature, values: Sequence[Any]) -> Callable[[Any], None] | None:
    checker = current().checker
    return checker.prepare(signature, values) if checker else None
