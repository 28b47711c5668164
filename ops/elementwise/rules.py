"""PyTorch's rules for the kinds of pointwise op, and the planner that applies them to a row of the table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.dtypes import compute_type, guard_fits, result_type
from ..core.example import Example
from ..core.plan import TYPE_NAMES, Plan, Scalar, Tensor, require
from ..core.registry import register, register_with_in_place
from ..engines.pointwise import elementwise
from ..scalar.halves import cheapest, rounding_scalars

ANY = frozenset(TYPE_NAMES)
NUMBERS = ANY - {torch.bool}
FLOATS = frozenset(dtype for dtype in ANY if dtype.is_floating_point)
_ON_INTEGERS = Example(lambda x: dict(self=x.like(dtype=torch.int32), other=1))


def on_device(*operands: Tensor | Scalar) -> bool:
    return all([isinstance(operand, Tensor) for operand in operands])


class Rule(NamedTuple):
    takes: frozenset[torch.dtype]
    """The dtypes to which the operands may promote."""
    covers: str
    to_float: bool = False
    """Integers and bools promote to the default dtype."""
    to_bool: bool = False
    binary: bool = False
    """Either of its two arguments may be a host scalar, which is an operand like any other."""
    valid: Callable[..., bool] = on_device
    """What PyTorch asks of the operands of an op that is not `binary`."""


class Row(NamedTuple):
    """`function` takes the arguments in schema order, after the function `inner` if there is one."""

    function: Any
    rule: Rule
    inner: Any = None
    on_bool: Any = None
    """Takes the place of `function` for bools."""
    on_cpu: Any = None
    """Takes its place on the CPU."""


def serve(
    overloads: str,
    function: Any,
    rule: Rule,
    *names: str,
    inner: Any = None,
    on_bool: Any = None,
    on_cpu: Any = None,
    in_place: bool = True,
) -> None:
    """Register the overloads, between which are spaces. Users call them by `names`, or else by their own.

    An op whose name ends in `_backward` goes by the name of its forward.
    """
    planner = functools.partial(plan_row, Row(function, rule, inner, on_bool, on_cpu))
    example = Example() if torch.float32 in rule.takes else _ON_INTEGERS
    for overload in overloads.split():
        name = overload.partition(".")[0]
        known_as = names or [name.removesuffix("_backward")]
        if name.endswith("_backward"):
            register(overload, *known_as, backward=True)(planner)
        elif name.startswith("__"):  # an operator, such as __lshift__, whose in-place form is __ilshift__
            register(overload, *known_as, example=example)(planner)
            register(f"__i{overload[2:]}", *known_as, example=example)(functools.partial(planner, in_place=True))
        else:
            add = register_with_in_place if in_place else register
            add(overload, *known_as, covers=rule.covers, example=example)(planner)


def plan_row(row: Row, plan: Plan, *arguments: Tensor | Scalar, in_place: bool = False) -> Tensor:
    """Python numbers after the tensors are parameters, which take no part in type promotion."""
    rule = row.rule
    plan.device.require_dtypes(*[argument.dtype for argument in arguments])
    operands = [one for one in arguments if rule.binary or isinstance(one, Tensor) or not one.wrapped]
    require(rule.binary or rule.valid(*operands))
    common = result_type(*operands)
    if rule.to_float and not common.is_floating_point:
        common = torch.get_default_dtype()
    require(common in rule.takes)
    parameters = [one for one in arguments[len(operands) :] if isinstance(one, Scalar)]
    require(len(operands) + len(parameters) == len(arguments))
    guard_parameters(plan, parameters, compute_type(common))

    function = row.on_cpu if row.on_cpu and plan.device.type == "cpu" else row.function
    function = row.on_bool if row.on_bool and common == torch.bool else cheapest(function, common)
    function, inner = (
        rounding_scalars(function, operands, common) if rule.binary else (function, cheapest(row.inner, common))
    )
    dtype = torch.bool if rule.to_bool else common
    return elementwise(plan, function, operands, common, parameters, in_place, inner=inner, dtype=dtype)


def guard_parameters(plan: Plan, parameters: Sequence[Scalar], held_in: torch.dtype) -> None:
    for parameter in parameters:
        plan.device.require_dtypes(parameter.dtype)
        guard_fits(plan, parameter, held_in)
