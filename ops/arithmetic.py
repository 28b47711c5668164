"""Binary arithmetic on the pointwise engine."""

from __future__ import annotations

import torch

from .dtypes import compute_type, guard_fits, result_type
from .language import jit, tl
from .plan import Plan, Scalar, Tensor, require
from .pointwise import elementwise
from .registry import register


@jit
def _add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@register("add.Tensor", "add")
def add(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar, in_place: bool = False) -> Tensor:
    plan.device.require_dtypes(a.dtype, b.dtype, alpha.dtype)
    common = result_type(a, b)
    require(alpha.dtype != torch.bool or common == torch.bool)
    require(common.is_floating_point or not alpha.dtype.is_floating_point)
    guard_fits(plan, alpha, common if plan.device.type == "cpu" or common == torch.bool else compute_type(common))
    return elementwise(plan, _add, (a, b), common, (alpha,), in_place)


@register("add_.Tensor", "add", "add_")
def add_(plan: Plan, a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar) -> Tensor:
    return add(plan, a, b, alpha, in_place=True)
