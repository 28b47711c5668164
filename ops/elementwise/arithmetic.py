"""Addition, subtraction and multiplication on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import compute_type, guard_fits, result_type
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register_with_in_place
from ..engines.pointwise import elementwise
from ..scalar import arithmetic


def _check_alpha(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar, negated: bool) -> torch.dtype:
    """Returns the dtype of the result."""
    plan.device.require_dtypes(a.dtype, b.dtype, alpha.dtype)
    common = result_type(a, b)
    require(alpha.dtype != torch.bool or common == torch.bool)
    require(common.is_floating_point or not alpha.dtype.is_floating_point)
    held_in = common if plan.device.type == "cpu" or common == torch.bool else compute_type(common)
    guard_fits(plan, alpha, held_in, negated)
    return common


_COVERS = "`alpha`, broadcasting, type promotion, Python and 0-d CPU scalars; floats, integers and bool"


@register_with_in_place("add.Tensor", "add", covers=_COVERS)
def add(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar, in_place: bool = False) -> Tensor:
    return elementwise(plan, arithmetic.add, (a, b), _check_alpha(plan, a, b, alpha, negated=False), (alpha,), in_place)


@register_with_in_place("sub.Tensor", "sub", covers=_COVERS)
def sub(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar, in_place: bool = False) -> Tensor:
    require(torch.bool not in (a.dtype, b.dtype))
    return elementwise(
        plan, arithmetic.subtract, (a, b), _check_alpha(plan, a, b, alpha, negated=True), (alpha,), in_place
    )


@register_with_in_place("mul.Tensor", "mul", covers=_COVERS)
def mul(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(a.dtype, b.dtype)
    return elementwise(plan, arithmetic.multiply, (a, b), result_type(a, b), in_place=in_place)
