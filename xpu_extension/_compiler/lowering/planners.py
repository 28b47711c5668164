"""Running an op's own planner inside a graph, where its scalars are constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._runtime.refusal import DETERMINISTIC, OUT_OF_RANGE
from ..._runtime.signature import Role, Signature
from ...ops import OPS
from ...ops.core.plan import Decline, Device, Number, Plan, Scalar, Tensor, kind_of, number_dtype, real
from ...ops.core.registry import Op

_signature = functools.cache(Signature)


@dataclass(slots=True, eq=False)
class _Constant(Scalar):
    value: Any = 0

    def passed_as(self, dtype: torch.dtype) -> Any:
        return real(self.value, dtype) if dtype.is_floating_point else Number(int(self.value), kind_of("i64", 1))


def registered(overload: Any) -> Op | None:
    op = OPS.get(overload.name().partition("::")[2])
    return op if op and op.namespace == overload.namespace else None


def builtin(overload: Any) -> Op:
    """Raises `Decline` unless a planner of ours serves it. A user's kernel is reached through the dispatcher."""
    op = registered(overload)
    if op is None or op.registered_by:
        raise Decline("no kernel")
    return op


def run_planner(op: Op, plan: Plan, values: Sequence[Any]) -> tuple[Any, ...]:
    """Add the op to the plan. `values` are its arguments in schema order. Raises `Decline`."""
    signature, constants = _signature(op), list[_Constant]()

    def argument(role: Role, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(value) if role is Role.CONSTANT else [argument(role, item) for item in value]
        if role is Role.CONSTANT or value is None or type(value) is Tensor:
            return value
        constants.append(_Constant(-1 - len(constants), number_dtype(value), True, value=value))
        return constants[-1]

    calls = len(plan.calls)
    results = op.planner(plan, *map(argument, signature.roles, signature.complete(values, {})))
    guards, plan.ranges, plan.needs_spare_memory = plan.ranges, [], False
    for slot, low, high, finite in guards:
        value = constants[-1 - slot].value
        if not low <= value <= high and (finite or math.isfinite(value)):
            raise Decline(OUT_OF_RANGE)
    for call in plan.calls[calls:]:
        call.arguments = tuple([item.value if type(item) is _Constant else item for item in call.arguments])
        call.keywords = {key: item.value if type(item) is _Constant else item for key, item in call.keywords.items()}
    return results if isinstance(results, tuple) else (results,)


def trial(op: Op, device: Device, values: Sequence[Any], inputs: int) -> tuple[Plan, tuple[Any, ...]]:
    """The same on a plan of its own, to learn what the planner would do."""
    plan = Plan(device, inputs)
    results = run_planner(op, plan, values)
    if plan.atomics and torch.are_deterministic_algorithms_enabled():
        raise Decline(DETERMINISTIC)
    if plan.written and min(plan.written) < inputs:
        raise Decline("writes to an input")
    return plan, results
