"""A plan's steps in order, with each buffer allocated just before its first step and freed after its last."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..ops.core.plan import Call, Launch, Plan, Tensor
from ..ops.core.variant import Argument, Variant, split

Step = tuple[Launch | Call, Variant | None, Sequence[Argument], list[int], list[int]]
"""The action, a launch's variant, the run-time arguments, and the slots to allocate before it and free after it."""


class Schedule(NamedTuple):
    plan: Plan
    steps: list[Step]
    untouched: list[int]
    """The slots of the results that no step touches."""


def schedule(plan: Plan) -> Schedule:
    if len(plan.launches) == 1 and not plan.calls and not plan.owns_inputs:
        launch, slots = plan.launches[0], list(range(plan.inputs, plan.inputs + len(plan.buffers)))
        return Schedule(plan, [(launch, *split(launch), slots, [])], [])
    actions: list[Launch | Call] = list(plan.launches)
    for count, call in enumerate(plan.calls):
        actions.insert(call.after + count, call)

    inputs = plan.inputs
    steps: list[Step] = []
    arguments: Sequence[Argument]
    frees: dict[int, list[int]] = {}
    for action in actions:
        allocated: list[int] = []
        freed: list[int] = []
        if isinstance(action, Launch):
            variant, arguments = split(action)
        else:
            variant, arguments = None, _tensors_in([*action.arguments, *action.keywords.values()])
            frees |= {result.slot: freed for result in action.results if result}
        for argument in arguments:
            if type(argument) is Tensor and ((slot := argument.slot) >= inputs or plan.owns_inputs):
                if slot not in frees and slot >= inputs:
                    allocated.append(slot)
                frees[slot] = freed
        steps.append((action, variant, arguments, allocated, freed))

    returned = slots_in(plan.results)
    for slot, freed in frees.items():
        if slot not in returned:
            freed.append(slot)
    return Schedule(plan, steps, [slot for slot in returned if slot >= inputs and slot not in frees])


def slots_in(values: Iterable[Any]) -> set[int]:
    return {tensor.slot for tensor in _tensors_in(values)}


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if type(value) is Tensor:
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _tensors_in(value)
    return tensors
