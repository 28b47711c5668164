"""The Python side of the C++ launcher: it plans the calls that the launcher has not seen, and reads its counts."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from .._base.errors import StrictError
from .._compat.torch_api import THREAD_STATE_KEY, hide_from_dynamo, native_library, without_torch_function
from .._runtime.backend import Backend
from .._runtime.blocks import Block, current
from .._runtime.refusal import OUT_OF_RANGE, OVERLAP, Refusal, refusal_for
from .._runtime.report import Outcome, Totals
from .._runtime.signature import MAX_PLANS, Signature
from ..ops import OPS
from ..ops.core.plan import Number, Plan, Tensor
from ..ops.core.registry import Op, op_for
from ..ops.core.variant import split
from .cuda_driver import CudaDriver
from .functions import call_function

# `Source` in csrc/plan.h.
_NUMBER, _POINTER = 0, 1
_SCALAR = {"i64": 2, "fp32": 3, "fp64": 4}
# `Means` in csrc/launcher.cpp.
_NOTHING, _PLANS, _FUNCTION = range(3)
# Outcomes kept back for ops, whatever number of reasons users' planners give.
_RESERVED_OUTCOMES = 256

Answer = tuple[int, Any, str | None, bool]
"""The outcome's number, the packed plan if there is one, what strict mode raises, and whether a failure may pass."""


class CppLauncher:
    name = "cpp"

    def __init__(self, backend: Backend, module: ModuleType, driver: CudaDriver) -> None:
        self.backend, self._module, self._driver = backend, module, driver
        self._outcomes: dict[Outcome, int] = {}
        self._lock = threading.Lock()
        self._hits = functools.lru_cache(maxsize=64)(lambda overloads: list(map(self._number, overloads)))
        module.connect(THREAD_STATE_KEY, vars(Block)["closed"], vars(Block)["cpp_state"], StrictError)
        self.overrides: dict[str, Any] = {}
        self._followed: dict[str, Op | None] = {}

    def install(self, overload: str, library: torch.library.Library) -> None:
        self.update(overload)
        self.overrides[overload].install(native_library(library))

    def update(self, overload: str) -> None:
        if overload not in self.overrides:
            self.overrides[overload] = self._override(Signature(OPS[overload]))
        op = op_for(overload, self.backend.type)
        if op is self._followed.get(overload):
            return
        self._followed[overload] = op
        if op is None:
            self.overrides[overload].follow(_NOTHING, [], None, None)
            return
        signature = Signature(op)
        means, method = (_FUNCTION, self._call) if op.function else (_PLANS, self._plan)
        decide = functools.partial(method, signature, self._number(overload))
        self.overrides[overload].follow(means, signature.roles, decide, functools.partial(_prepare_check, signature))

    def attach(self, block: Block) -> Totals:
        listed, inverted = self._hits(block.overloads.listed), block.overloads.inverted
        block.cpp_state = self._module.new_block(listed, inverted, block.strict, block.checker is not None)
        return functools.partial(self._totals, block.cpp_state)

    def set_default(self, block: Block) -> None:
        self._module.set_default(block.cpp_state)

    def _totals(self, state: object) -> dict[Outcome, int]:
        outcomes = list(self._outcomes)
        counts = self._module.counts(state, len(outcomes))
        return {outcome: count for outcome, count in zip(outcomes, counts, strict=True) if count}

    def _number(self, outcome: Outcome) -> int:
        with self._lock:
            if outcome not in self._outcomes and len(self._outcomes) == self._module.MAX_OUTCOMES:
                raise RuntimeError("xpu_extension: too many ops and fallback reasons")
            return self._outcomes.setdefault(outcome, len(self._outcomes))

    def _override(self, signature: Signature) -> Any:
        name = signature.op.overload
        outcomes = [self._number(outcome) for outcome in (name, (name, OUT_OF_RANGE), (name, OVERLAP))]
        packet, _, overload = name.partition(".")
        without_block = None
        if signature.op.standalone and not self.backend.interpreted:
            without_block = self._module.new_block(outcomes[:1], False, False, False)
        return self._module.Override(
            *(f"{signature.op.namespace}::{packet}", overload, self.backend.type, self._driver.addresses),
            *(len(signature.roles), outcomes, MAX_PLANS, without_block),
        )

    @hide_from_dynamo
    def _plan(self, signature: Signature, hit: int, values: Sequence[Any]) -> Answer:
        try:
            with without_torch_function():
                plan, place = signature.plan_call(values, self.backend.type)
            return hit, pack(plan, -1 if place.index is None else place.index, self._driver), None, False
        except Exception as error:
            return self._refused(signature, refusal_for(signature.op.overload, error))

    @hide_from_dynamo
    def _call(self, signature: Signature, hit: int, values: Sequence[Any]) -> Answer:
        """With the function's results in place of a plan."""
        result = call_function(signature, values)
        return self._refused(signature, result) if type(result) is Refusal else (hit, result, None, False)

    def _refused(self, signature: Signature, refusal: Refusal) -> Answer:
        outcome = signature.op.overload, refusal.reason
        if outcome not in self._outcomes and len(self._outcomes) >= self._module.MAX_OUTCOMES - _RESERVED_OUTCOMES:
            outcome = signature.op.overload, "other reasons"
        return self._number(outcome), None, refusal.strict_error, refusal.transient


@hide_from_dynamo
def _prepare_check(signature: Signature, values: Sequence[Any]) -> Callable[[Any], None] | None:
    checker = current().checker
    return checker.prepare(signature, values) if checker else None


def pack(plan: Plan, index: int, driver: CudaDriver) -> tuple[Any, ...]:
    """The plan in the form that `Plan` in csrc/plan.h reads."""
    results = [result.slot if result else -1 for result in plan.results]
    buffers = [
        (
            buffer.shape,
            buffer.strides,
            buffer.dtype,
            0 if buffer.slot in results else buffer.span * buffer.dtype.itemsize,
        )
        for buffer in plan.buffers
    ]
    launches = []
    for launch in plan.launches:
        variant, arguments = split(launch)
        words: list[Any] = []
        for argument in arguments:
            if type(argument) is Tensor:
                words += _POINTER, argument.slot, argument.byte_offset
            elif type(argument) is Number:
                words += (
                    _NUMBER,
                    0,
                    argument.value if type(argument.value) is int else _bits(argument.value, argument.kind.type),
                )
            else:
                words += _SCALAR[argument.kind.type], argument.slot, 0  # type: ignore[union-attr]
        launches.append((*driver.function(variant, index), launch.grid, words))
    return index, driver.context(index), buffers, launches, results, plan.written, plan.ranges, plan.apart


def _bits(value: float, type_name: str) -> int:
    return struct.unpack("<q", struct.pack("<d" if type_name == "fp64" else "<f4x", value))[0]
