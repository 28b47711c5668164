"""`clamp` and its kin, with numbers or tensors for limits."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..core.dtypes import compute_type, result_type
from ..core.example import Example
from ..core.overlap import write_in_place
from ..core.plan import InRange, Plan, Scalar, Tensor, require
from ..core.registry import register_with_in_place
from ..core.strides import copy_strides, result_strides
from ..engines.pointwise import map_elements, promoted
from ..scalar import piecewise
from .rules import NUMBERS, Row, Rule, guard_parameters, plan_row, serve

_RULE = Rule(NUMBERS, "Numbers or tensors for limits; floats and integers")


def _function(plan: Plan, low: object, high: object) -> Any:
    require(low is not None or high is not None)
    if low is None or high is None:
        return piecewise.minimum if low is None else piecewise.maximum
    return piecewise.clamp_keeping_zeros if plan.device.type == "cpu" else piecewise.clamp


def _guard_limits(plan: Plan, limits: list[Scalar], common: torch.dtype) -> None:
    require(common != torch.bool)
    guard_parameters(plan, limits, common if plan.device.type == "cpu" else compute_type(common))
    if common == torch.uint8:
        plan.ranges += [InRange(limit.slot, 0, 255) for limit in limits]  # other ops wrap a negative scalar


@register_with_in_place("hardtanh", "hardtanh", "relu6", covers="Any limits; floats and integers")
def hardtanh(plan: Plan, x: Tensor, low: Scalar, high: Scalar, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(x.dtype)
    _guard_limits(plan, [low, high], x.dtype)
    if in_place:
        write_in_place(plan, x)
    out = x if in_place else plan.allocate(x.dtype, x.shape, copy_strides(x))
    map_elements(plan, _function(plan, low, high), out, [x, low, high], x.dtype)
    return out


@register_with_in_place("clamp_min", "clamp_min", "clamp")
def clamp_min(plan: Plan, x: Tensor, low: Scalar, in_place: bool = False) -> Tensor:
    return _between_numbers(plan, x, low, None, in_place)


@register_with_in_place("clamp_max", "clamp_max", "clamp")
def clamp_max(plan: Plan, x: Tensor, high: Scalar, in_place: bool = False) -> Tensor:
    return _between_numbers(plan, x, None, high, in_place)


@register_with_in_place("clamp", "clamp", example=Example(lambda x: dict(min=0, max=1)))
def clamp(plan: Plan, x: Tensor, low: Scalar | None, high: Scalar | None, in_place: bool = False) -> Tensor:
    if lone := None if low and high else low or high:
        # Unlike its kin, it leaves a lone limit of NaN to the device's kernel, and those disagree.
        plan.ranges.append(InRange(lone.slot, -math.inf, math.inf, finite=True))
    return _between_numbers(plan, x, low, high, in_place)


def _between_numbers(plan: Plan, x: Tensor, low: Scalar | None, high: Scalar | None, in_place: bool) -> Tensor:
    function, limits = _function(plan, low, high), [limit for limit in (low, high) if limit]
    plan.device.require_dtypes(x.dtype, *[limit.dtype for limit in limits])
    common = result_type(x, *limits)
    _guard_limits(plan, limits, common)
    if in_place:
        require(common == x.dtype)
        write_in_place(plan, x)
    out = x if in_place else plan.allocate(common, x.shape, result_strides([promoted(x, common)], x.shape))
    map_elements(plan, function, out, [x, *limits], common)
    return out


@register_with_in_place(
    "clamp.Tensor", "clamp", covers=_RULE.covers, example=Example(lambda x: dict(min=x.like(), max=x.like()))
)
def clamp_by_tensors(plan: Plan, x: Tensor, low: Tensor | None, high: Tensor | None, in_place: bool = False) -> Tensor:
    limits = [limit for limit in (low, high) if limit]
    return plan_row(Row(_function(plan, low, high), _RULE), plan, x, *limits, in_place=in_place)


serve("clamp_min.Tensor", piecewise.maximum, _RULE, "clamp_min", "clamp")
serve("clamp_max.Tensor", piecewise.minimum, _RULE, "clamp_max", "clamp")
