"""Layer norm on the row-norm kernels.

`layer_norm` itself is a composite op, and an override of it would lose its gradients. These are the two ops that it
and its backward reach the device as.
"""

import math
from collections.abc import Sequence

import torch

from ..core.dtypes import compute_type
from ..core.example import Example
from ..core.plan import Plan, Scalar, Tensor
from ..core.registry import register
from .arguments import allocate_gradients, check_saved, normalised_axis, parameter_dtype, row_example
from .kernels.row_backward import row_norm_gradients
from .kernels.row_forward import normalise_rows


def _statistics_dtype(plan: Plan, x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> torch.dtype:
    # PyTorch's CPU kernel alone takes fp32 parameters with a half input, and keeps statistics in their dtype.
    on_cpu = plan.device.type == "cpu"
    dtype = parameter_dtype(plan, x, shape, parameters, may_be_fp32=on_cpu)
    return dtype if on_cpu else compute_type(x.dtype)


_EXAMPLE = Example(row_example)


@register(
    "native_layer_norm",
    "layer_norm",
    covers="Any rank, normalised shape and width, optional weight and bias, every output mask",
    example=_EXAMPLE,
)
def layer_norm(
    plan: Plan, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: Scalar
) -> tuple[Tensor, Tensor, Tensor]:
    axis = normalised_axis(x, shape)
    dtype, kept = _statistics_dtype(plan, x, shape, weight, bias), x.shape[:axis] + (1,) * len(shape)
    y, means, rstds = plan.allocate(x.dtype, x.shape), plan.allocate(dtype, kept), plan.allocate(dtype, kept)
    normalise_rows(plan, x, axis, weight, bias, eps.passed_as(compute_type(x.dtype)), means, rstds, y)
    return y, means, rstds


@register("native_layer_norm_backward", "layer_norm", backward=True, example=_EXAMPLE)
def layer_norm_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    means: Tensor,
    rstds: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axis = normalised_axis(x, shape)
    check_saved(grad, x, math.prod(x.shape[:axis]), _statistics_dtype(plan, x, shape, weight, bias), means, rstds)
    d_x, d_weight, d_bias = allocate_gradients(plan, (x, weight, bias), output_mask)
    if any(output_mask):
        row_norm_gradients(plan, grad, x, axis, weight, means, rstds, d_x, d_weight, d_bias)
    return d_x, d_weight, d_bias
