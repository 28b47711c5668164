"""The public function, and which calls the op can take."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor, nn

from ..._base.dtypes import FLOATS, widened
from ..._compat.torch_api import is_transformed
from .op import loss
from .problem import Problem, expression


def is_plain(tensor: object) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested  # type: ignore[attr-defined]


def _autocasts(tensor: Tensor) -> bool:
    is_eligible = tensor.dtype in FLOATS and tensor.dtype != torch.float64 and not tensor.is_meta
    return is_eligible and torch.is_autocast_enabled(tensor.device.type)


def product_dtype(x: Tensor, matrix: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """That of `F.linear`'s result, if the call is valid and the op can take it."""
    tensors = [x, matrix] if bias is None else [x, matrix, bias]
    if not all([is_plain(one) and one.device == x.device and one.numel() for one in tensors]) or x.is_meta:
        return None
    if matrix.dim() != 2 or x.shape[-1:] != matrix.shape[1:] or (bias is not None and bias.shape != matrix.shape[:1]):
        return None
    dtypes = [torch.get_autocast_dtype(x.device.type) if _autocasts(one) else one.dtype for one in tensors]
    return dtypes[0] if dtypes[0] in FLOATS and all([dtype == dtypes[0] for dtype in dtypes]) else None


def loss_dtype(problem: Problem, reduction: str, logits: torch.dtype) -> torch.dtype | None:
    """That of `F.cross_entropy`'s result on logits of that dtype, if the call is valid and the op can take it."""
    x, matrix, _, target, weight, ignored, smoothing = problem[:7]
    if not is_plain(target) or (target.dtype, target.device) != (torch.int64, x.device) or target.shape != x.shape[:-1]:
        return None
    if reduction not in ("none", "mean", "sum") or not isinstance(ignored, int) or isinstance(ignored, bool):
        return None
    if not isinstance(smoothing, (int, float)) or not 0 <= smoothing <= 1:
        return None
    dtype = widened(logits) if _autocasts(x) else logits
    if weight is None:
        return dtype
    if not is_plain(weight) or weight.shape != matrix.shape[:1] or weight.device != x.device or weight.requires_grad:
        return None
    return dtype if (widened(weight.dtype) if _autocasts(weight) else weight.dtype) == dtype else None


def _as_python(number: object) -> object:
    """NumPy's numbers pass for Python's in PyTorch."""
    if isinstance(number, (int, float)) or not isinstance(number, numbers.Real):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, holding a chunk of the logits at a time.

    It needs no block. Without a usable device, it runs the chunks on PyTorch's ops.

    Args:
        input: Of shape (..., features).
        linear_weight: Of shape (classes, features).
        target: Class indices, of the shape of `input` less its last dimension.
        linear_bias: None, or of shape (classes,).
        weight: Each class's weight in the loss.
        reduction: "mean", "sum" or "none". With "none" the result is minus each target's log-probability.
        ignore_index: The target that adds no loss. None means -100.
        label_smoothing: From 0 to 1.
        softcap: If given, the logits become `softcap * tanh(logits / softcap)`.
    """
    cap, smoothing, ignored = [_as_python(number) for number in (softcap, label_smoothing, ignore_index)]
    if cap is not None and (not isinstance(cap, (int, float)) or isinstance(cap, bool)):
        raise TypeError(f"softcap must be a number or None, not {type(softcap).__name__}")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"softcap must be positive and finite, but is {softcap}")
    ignored = -100 if ignored is None else ignored
    problem = Problem(input, linear_weight, linear_bias, target, weight, ignored, smoothing, 1.0, cap)  # type: ignore[arg-type]
    logits = None if is_transformed() else product_dtype(input, linear_weight, linear_bias)
    dtype = None if logits is None else loss_dtype(problem, reduction, logits)
    if dtype is None:
        return expression(problem, reduction)  # and so PyTorch's own error, if the call is invalid
    bias = None if linear_bias is None else linear_bias.to(logits)
    return loss(Problem(input.to(logits), linear_weight.to(logits), bias, *problem[3:]), reduction, dtype)
