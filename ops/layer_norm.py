"""Layer norm on the row-norm kernels.

`layer_norm` itself is a composite op, and an override of it would lose its gradients. These are the two ops that it
and its backward reach the device as.
"""

import math
from collections.abc import Sequence

import torch

from .dtypes import HALVES, compute_type
from .plan import Plan, Scalar, Tensor, Unsupported, require
from .registry import register
from .row_norm_backward import row_norm_gradients
from .row_norm_forward import normalise_rows


def _check(plan: Plan, x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> tuple[int, torch.dtype]:
    """Returns the first normalised dimension and the dtype of the statistics."""
    axis = len(x.shape) - len(shape)
    require(len(shape) > 0 and axis >= 0 and x.shape[axis:] == shape)
    given = [parameter for parameter in parameters if parameter]
    require(all([parameter.shape == shape for parameter in given]))
    plan.device.require_dtypes(x.dtype)
    require(x.dtype.is_floating_point)
    on_cpu = plan.device.type == "cpu"
    dtypes = {parameter.dtype for parameter in given} or {x.dtype}
    # PyTorch's CPU kernel alone takes fp32 parameters with a half input, and keeps statistics in their dtype.
    if dtypes != {x.dtype} and not (on_cpu and x.dtype in HALVES and dtypes == {torch.float32}):
        raise Unsupported("mixed dtypes")
    return axis, dtypes.pop() if on_cpu else compute_type(x.dtype)


@register("native_layer_norm", "layer_norm")
def layer_norm(
    plan: Plan, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: Scalar
) -> tuple[Tensor, Tensor, Tensor]:
    axis, statistics = _check(plan, x, shape, weight, bias)
    y = plan.allocate(x.dtype, x.shape)
    means, rstds = (plan.allocate(statistics, (*x.shape[:axis], *[1] * len(shape))) for _ in range(2))
    normalise_rows(plan, x, axis, weight, bias, eps, means, rstds, y)
    return y, means, rstds


@register("native_layer_norm_backward", "layer_norm", backward=True)
def layer_norm_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    means: Tensor,
    rstds: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axis, statistics = _check(plan, x, shape, weight, bias)
    require(grad.shape == x.shape and all([isinstance(tensor, Tensor) for tensor in (means, rstds)]))
    require(means.numel == rstds.numel == math.prod(x.shape[:axis]))
    if (grad.dtype, means.dtype, rstds.dtype) != (x.dtype, statistics, statistics):
        raise Unsupported("mixed dtypes")
    gradients = []
    for source, needed in zip((x, weight, bias), wanted, strict=True):
        require(source is not None or not needed)
        gradients.append(plan.allocate(source.dtype, source.shape) if source and needed else None)
    if any(wanted):
        row_norm_gradients(plan, grad, x, axis, weight, means, rstds, *gradients)
    return tuple(gradients)
