"""Cross entropy on class indices.

PyTorch always writes the log-probabilities, and its backward pass builds a dense one-hot gradient to read them with.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.dtypes import FLOATS, HALVES, widened
from .._compat.torch_api import overload_of
from .._launchers.gradients import Gradient
from .._launchers.shortcuts import SHORTCUTS, Shortcut
from .define import define

_NONE, _MEAN, _SUM = range(3)
_native = overload_of("aten", "cross_entropy_loss").decompose


def _class_dim(x: Tensor) -> int:
    return int(x.dim() > 1)


def row_weights(target: Tensor, weight: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    counted = target != ignored
    return counted.to(dtype) if weight is None else weight.to(dtype).take(target * counted).where(counted, 0)


def _decomposed_forward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: float | None,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, ...]:
    loss = _native(
        x.to(dtype), target, weight if weight is None else weight.to(dtype), reduction, ignored, smoothing or 0.0
    )
    weights = row_weights(target, weight, ignored, widened(x.dtype))
    log_p = x.log_softmax(_class_dim(x), x.dtype) if save else x.new_empty(0)
    return loss.clone(), log_p, weights.sum() if reduction == _MEAN else weights.new_empty(0)


def _log_p_gradient(
    grad: Tensor,
    log_p: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    reduction: int,
    ignored: int,
    smoothing: float | None,
) -> Tensor:
    dim, dtype, counted = _class_dim(log_p), widened(log_p.dtype), target != ignored
    grad = torch.where(counted, grad.to(dtype) / total_weight if reduction == _MEAN else grad.to(dtype), 0)
    own = grad * row_weights(target, weight, ignored, dtype) * ((smoothing or 0) - 1)
    dense = torch.zeros_like(log_p).scatter(dim, (target * counted).unsqueeze(dim), own.to(log_p.dtype).unsqueeze(dim))
    if not smoothing:
        return dense
    even = grad.unsqueeze(dim) * (smoothing / log_p.shape[dim])
    if weight is not None:
        even = even * weight.to(dtype).view(-1, *[1] * (log_p.dim() - 2))
    return (dense - even).to(log_p.dtype)


def _through_log_softmax(grad: Tensor, log_p: Tensor) -> Tensor:
    return torch.ops.aten._log_softmax_backward_data(grad, log_p, _class_dim(log_p), log_p.dtype)


def _decomposed_backward(grad: Tensor, log_p: Tensor, *rest: Any) -> Tensor:
    return _through_log_softmax(_log_p_gradient(grad, log_p, *rest), log_p)


def _fake_forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *rest: Any) -> tuple[Tensor, ...]:
    dtype, save = rest[-2:]
    return (
        x.new_empty(target.shape if reduction == _NONE else (), dtype=dtype),
        x.new_empty(x.shape if save else 0),
        x.new_empty(() if reduction == _MEAN else 0, dtype=widened(x.dtype)),
    )


def _save(needed: Sequence[bool], inputs: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    _, target, weight, *options, _, keeps_log_p = inputs
    if not keeps_log_p:
        raise ValueError("cross_entropy has a gradient only with save=True")
    return results[1], target, weight, results[2], *options


def _differentiably(grad: Tensor | None, d_log_p: Tensor | None, log_p: Tensor, *rest: Any) -> tuple[Tensor | None]:
    """The log-probabilities are a differentiable result, which is how a double backward finds its way to the logits."""
    d_x = None if grad is None else _decomposed_backward(grad, log_p, *rest)
    if d_log_p is not None:
        further = _through_log_softmax(d_log_p, log_p)
        d_x = further if d_x is None else d_x + further
    return (d_x,)


_backward = define(
    "cross_entropy_backward(Tensor grad, Tensor log_p, Tensor target, Tensor? weight, Tensor total_weight, "
    "int reduction, int ignored, float? smoothing) -> Tensor",
    _decomposed_backward,
    lambda grad, log_p, *rest: log_p.new_empty(log_p.shape),
)
_forward = define(
    "cross_entropy(Tensor x, Tensor target, Tensor? weight, int reduction, int ignored, float? smoothing, "
    "ScalarType dtype, bool save) -> (Tensor, Tensor, Tensor)",
    _decomposed_forward,
    _fake_forward,
    Gradient(_save, _differentiably, _backward.overload, differentiable=2),
)


def _loss_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Autocast takes the log-probabilities in the logits' dtype, and the loss in fp32."""
    return widened(dtype) if dtype in HALVES and torch.is_autocast_enabled(device.type) else dtype


def first_out_of_range(target: Tensor, classes: int, ignored: int) -> int | None:
    labels = target.numpy(force=True)  # ATen ops would show in the report
    bad = labels[(labels != ignored) & ((labels < 0) | (labels >= classes))]
    return int(bad[0]) if len(bad) else None


def _has_valid_targets(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, *rest: Any) -> bool:
    return first_out_of_range(target, x.shape[_class_dim(x)], ignored) is None


def _arguments(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> tuple[Any, ...] | None:
    shape, dim, device = x.shape, _class_dim(x), x.device
    if x.dtype not in FLOATS or not shape or 0 in shape or not 0 <= smoothing <= 1 or not _NONE <= reduction <= _SUM:
        return None
    if target.dtype != torch.int64 or target.shape != shape[:dim] + shape[dim + 1 :] or target.device != device:
        return None
    dtype = x.dtype if x.is_meta else _loss_dtype(x.dtype, device)
    if weight is not None:
        if weight.shape != (shape[dim],) or weight.device != device or weight.requires_grad:
            return None
        if weight.dtype != dtype and (weight.dtype not in FLOATS or _loss_dtype(weight.dtype, device) != dtype):
            return None
    trains = torch.is_grad_enabled() and x.requires_grad
    if trains and target.dim() > 1:
        target = target.contiguous()  # PyTorch saves such a copy too, so the caller may overwrite a strided target
    return x, target, weight, reduction, ignored, smoothing or None, dtype, trains


SHORTCUTS.append(Shortcut("cross_entropy_loss", "cross_entropy", _forward.eager, _arguments, _has_valid_targets))
