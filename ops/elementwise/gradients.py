"""The backward passes of dropout and of the mean squared error, whose forward passes stay with PyTorch."""

from __future__ import annotations

import torch

from ..core.dtypes import compute_type
from ..core.plan import Plan, Scalar, Tensor, real, require
from ..core.registry import register
from ..core.strides import broadcast_shape, suggested_strides
from ..engines.pointwise import allocate_result, map_elements
from ..scalar import arithmetic
from .rules import on_device

_COVERS = "Only the backward"
_MEAN = 1


@register("native_dropout_backward", "dropout_backward", covers=_COVERS)
def dropout_backward(plan: Plan, grad: Tensor, mask: Tensor, scale: Scalar) -> Tensor:
    plan.device.require_dtypes(grad.dtype)
    require(on_device(grad, mask) and grad.dtype.is_floating_point and mask.dtype == torch.bool)
    require(broadcast_shape((grad, mask)) == grad.shape)
    if plan.device.type == "cpu":
        out = allocate_result(plan, (grad, mask), grad.dtype, grad.dtype)
    else:
        out = plan.allocate(grad.dtype, grad.shape, suggested_strides(grad, grad.shape))
    map_elements(plan, arithmetic.dropout_backward, out, [grad, mask, scale], grad.dtype)
    return out


@register("mse_loss_backward", "mse_loss_backward", covers=_COVERS)
def mse_loss_backward(plan: Plan, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    plan.device.require_dtypes(grad.dtype, x.dtype, target.dtype)
    require(on_device(grad, x, target) and x.dtype.is_floating_point and grad.dtype == x.dtype == target.dtype)
    require(broadcast_shape((x, target, grad)) == x.shape)
    scale = real(2 / x.numel if reduction == _MEAN else 2, compute_type(x.dtype))
    out = plan.allocate(x.dtype, x.shape)
    map_elements(plan, arithmetic.mse_loss_backward, out, [grad, x, target, scale], x.dtype)
    return out
