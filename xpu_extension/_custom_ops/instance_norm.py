"""Affine instance norm without running statistics.

PyTorch repeats the weight and the bias for each sample, runs a batch norm, and sums their gradients afterwards. On
small tensors those four launches cost more than the norm does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import FLOATS, widened
from .._launchers.gradients import Gradient
from .._launchers.shortcuts import SHORTCUTS, Shortcut
from .define import define


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


def _as_one_sample(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(1, tensor.shape[0] * tensor.shape[1], -1)


def _decomposed_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    weights, biases = weight.repeat(len(x)), bias.repeat(len(x))
    y, mean, rstd = torch.native_batch_norm(
        _as_one_sample(x), _widened(weights), _widened(biases), None, None, True, 0.0, eps
    )
    return y.view(x.shape).detach(), mean, rstd, weights


def _decomposed_backward(
    grad: Tensor, x: Tensor, weights: Tensor, mean: Tensor, rstd: Tensor, eps: float, output_mask: Sequence[bool]
) -> tuple[Tensor, ...]:
    d_x, *by_sample = torch.ops.aten.native_batch_norm_backward(
        _as_one_sample(grad), _as_one_sample(x), _widened(weights), None, None, mean, rstd, True, eps, output_mask
    )
    by_channel = [
        d.view(x.shape[:2]).sum(0).to(weights.dtype) if needed else x.new_empty(0)
        for d, needed in zip(by_sample, output_mask[1:], strict=True)
    ]
    return d_x.view(x.shape) if output_mask[0] else x.new_empty(0), *by_channel


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    weights = weight.new_empty(x.shape[0] * x.shape[1])
    return x.new_empty(x.shape), *(torch.empty_like(_widened(weights)) for _ in range(2)), weights


def _fake_backward(grad: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    gradients = x.new_empty(x.shape), weights.new_empty(x.shape[1]), weights.new_empty(x.shape[1])
    return tuple(d if needed else x.new_empty(0) for d, needed in zip(gradients, rest[-1], strict=True))


def _save(needed: Sequence[bool], inputs: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    """Like PyTorch it saves a copy of the weight for each sample, so an optimizer may step before the backward pass."""
    _, mean, rstd, weights = results
    return inputs[0], weights, mean, rstd, inputs[3], needed[:3]


def _differentiably(grad: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The values stay the copy's, and the derivative goes to the weight."""
    weight = rest[-1]
    return _decomposed_backward(grad, x, weights + (weight - weight.detach()).repeat(len(x)), *rest[:-1])


_backward = define(
    "affine_instance_norm_backward(Tensor grad, Tensor x, Tensor weights, Tensor mean, Tensor rstd, float eps, "
    "bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _decomposed_backward,
    _fake_backward,
)
_forward = define(
    "affine_instance_norm(Tensor x, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    _decomposed_forward,
    _fake_forward,
    Gradient(_save, _differentiably, _backward.overload, kept=(1,)),
)


def _arguments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    use_input_statistics: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Any, ...] | None:
    if weight is None or bias is None or running_mean is not None or running_variance is not None:
        return None
    shape, dtype = x.shape, weight.dtype
    if not use_input_statistics or len(shape) < 3 or 0 in shape or not weight.shape == bias.shape == shape[1:2]:
        return None
    if x.dtype not in FLOATS or bias.dtype != dtype or not weight.device == bias.device == x.device:
        return None
    if dtype not in (x.dtype, widened(x.dtype)):
        return None
    return x.contiguous(), weight, bias, eps


SHORTCUTS.append(Shortcut("instance_norm", "affine_instance_norm", _forward.eager, _arguments))
