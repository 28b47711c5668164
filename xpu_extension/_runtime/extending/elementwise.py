"""The pointwise engine as a user's planner calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.core.dtypes import can_cast, result_type
from ...ops.core.overlap import write_in_place
from ...ops.core.plan import Number, Plan, Scalar, Tensor, require
from ...ops.core.strides import broadcast_shape
from ...ops.engines.pointwise import allocate_result, map_elements
from ...ops.scalar.halves import rounding_scalars
from .plans import UserPlan


# Unlike its arithmetic, PyTorch's comparisons round a host scalar to half precision.
def elementwise(
    plan: Plan,
    function: Any,
    operands: Sequence[Tensor | Scalar],
    dtype: torch.dtype | None = None,
    parameters: Sequence[Scalar | Number] = (),
    in_place: bool = False,
    *,
    out: Tensor | None = None,
    common: torch.dtype | None = None,
    inner: Any = None,
) -> Tensor:
    """Plan `function(*operands, *parameters)` for any strides and broadcasting, and return the result.

    Args:
        dtype: Of the result. The operands are converted to it, or for `torch.bool` to their promoted dtype.
        in_place: Write to the first operand.
        out: Write to this argument.
        common: Another name for `dtype`.
        inner: A Triton function that is passed to `function` first.
    """
    dtype = common if dtype is None else dtype if common is None else None
    if not isinstance(dtype, torch.dtype):
        raise TypeError("elementwise takes the result's torch.dtype once, as dtype or as common")
    sources = [*operands, *parameters]
    typed = [source for source in sources if isinstance(source, Tensor | Scalar)]
    plan.device.require_dtypes(dtype, *[source.dtype for source in typed])
    # The logical ops do convert to bool.
    compares = dtype == torch.bool and not (isinstance(plan, UserPlan) and plan.contract.name.startswith("logical_"))
    common = result_type(*typed) if compares else dtype
    if compares and len(sources) == 2 and inner is None:
        function, inner = rounding_scalars(function, sources, common)

    target = operands[0] if in_place else out
    if target is None:
        target = allocate_result(plan, operands, common, dtype)
    else:
        require(
            isinstance(target, Tensor) and target.shape == broadcast_shape(operands) and can_cast(dtype, target.dtype)
        )
        assert isinstance(target, Tensor)
        if target.slot < plan.inputs:
            others = [source for source in operands if source is not target and source.slot < plan.inputs]
            write_in_place(plan, target, others)
    map_elements(plan, function, target, sources, common, inner)
    return target
