"""RMS norm, y = x / sqrt(mean(x ** 2) + eps) * weight: the row-norm kernels without their mean.

`rms_norm` reaches the device as these two ops, unless its dtypes are mixed or its input is channels_last. PyTorch then
spells it out in small ops.
"""

import math
from collections.abc import Sequence

import torch

from ..core.dtypes import compute_type
from ..core.example import Example
from ..core.plan import Decline, Plan, Scalar, Tensor, real
from ..core.registry import register
from ..core.strides import channels_last_strides
from .arguments import allocate_gradients, check_saved, normalised_axis, parameter_dtype, row_example
from .kernels.row_backward import row_norm_gradients
from .kernels.row_forward import normalise_rows

_EXAMPLE = Example(row_example)


@register(
    "_fused_rms_norm",
    "rms_norm",
    covers="As layer norm. With mixed dtypes or a channels_last input, PyTorch spells it out in small ops instead",
    example=_EXAMPLE,
)
def rms_norm(
    plan: Plan, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: Scalar | None
) -> tuple[Tensor, Tensor]:
    axis = normalised_axis(x, shape)
    compute = compute_type(parameter_dtype(plan, x, shape, [weight], may_be_fp32=False))
    if plan.device.type == "cpu" and channels_last_strides(x):
        raise Decline("channels_last")  # the result would have to be too
    y, rstds = plan.allocate(x.dtype, x.shape), plan.allocate(compute, x.shape[:axis] + (1,) * len(shape))
    epsilon = eps.passed_as(compute) if eps else real(torch.finfo(compute).eps, compute)
    normalise_rows(plan, x, axis, weight, None, epsilon, None, rstds, y)
    return y, rstds


def _backward_decomposition(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    rstds: torch.Tensor,
    weight: torch.Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """PyTorch has no such kernel for the CPU, but autograd calls it once the forward op has one there."""
    axis = x.dim() - len(shape)
    n = x * rstds
    d_x = d_weight = None
    if output_mask[0]:
        h = grad.to(n.dtype) if weight is None else grad.to(n.dtype) * weight
        grad_dot = (h * n).mean(tuple(range(axis, x.dim())), keepdim=True)
        d_x = ((h - n * grad_dot) * rstds).to(x.dtype).contiguous()
    if output_mask[1] and weight is not None:
        d_weight = (grad * n).reshape(math.prod(x.shape[:axis]), *shape).sum(0).to(weight.dtype)
    return d_x, d_weight


@register(
    "_fused_rms_norm_backward", "rms_norm", backward=True, decomposition=_backward_decomposition, example=_EXAMPLE
)
def rms_norm_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstds: Tensor,
    weight: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axis = normalised_axis(x, shape)
    compute = compute_type(parameter_dtype(plan, x, shape, [weight], may_be_fp32=False))
    check_saved(grad, x, math.prod(x.shape[:axis]), compute, rstds)
    d_x, d_weight = allocate_gradients(plan, (x, weight), output_mask)
    if any(output_mask):
        row_norm_gradients(plan, grad, x, axis, weight, None, rstds, d_x, d_weight, None)
    return d_x, d_weight
