"""`where` on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import result_type
from ..core.language import jit, tl
from ..core.plan import Decline, Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import broadcast_shape, result_strides
from ..engines.pointwise import map_elements, promoted


@jit
def _choose(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, a, b)


@register("where.self", "where", covers="Broadcasting, type promotion and scalars")
def where(plan: Plan, condition: Tensor | Scalar, a: Tensor | Scalar, b: Tensor | Scalar) -> Tensor:
    if condition.dtype == torch.uint8:
        raise Decline("deprecated uint8 condition")
    require(condition.dtype == torch.bool)
    plan.device.require_dtypes(a.dtype, b.dtype)
    common, shape = result_type(a, b), broadcast_shape((condition, a, b))
    out = plan.allocate(common, shape, result_strides([condition, promoted(a, common), promoted(b, common)], shape))
    map_elements(plan, _choose, out, [condition, a, b], common)
    return out
