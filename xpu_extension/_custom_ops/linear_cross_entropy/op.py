"""`torch.ops.xpu_extension.linear_cross_entropy`, on a matrix of rows, and its backward.

A sum of the losses has one upstream gradient for all rows. So its gradients are made in the forward pass, and the
backward pass only scales them. Otherwise the backward pass computes the logits again, which is a fourth product.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.dtypes import widened
from ..._compat.torch_api import needs_decomposed_backward
from ..._launchers.gradients import Gradient
from ..cross_entropy import row_weights
from ..define import define
from .chunks import sum_dtype, sweep
from .problem import Problem, expression

_FP16_UNIT = 2.0**14
"""The upstream gradient in the forward pass. With 1, small probabilities would vanish before a loss scale met them."""
_PROBLEM = (
    "Tensor x, Tensor matrix, Tensor? bias, Tensor target, Tensor? weight, int ignored, float smoothing, float scale, "
    "float? softcap"
)


def _unit(dtype: torch.dtype) -> float:
    return _FP16_UNIT if dtype == torch.float16 else 1.0


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, summed, early = Problem(*arguments[:-2]), *arguments[-2:]
    x = problem.x
    grad = x.new_full((len(x),), _unit(x.dtype), dtype=widened(x.dtype)) if any(early) else None
    with torch.autocast(x.device.type, enabled=False):
        losses, gradients = sweep(problem, grad, early)
    return losses.sum() if summed else losses, *gradients


def _like(problem: Problem, wanted: Sequence[bool], dtypes: Sequence[torch.dtype]) -> tuple[Tensor, ...]:
    shapes = problem.x.shape, problem.matrix.shape, problem.matrix.shape[:1]
    rows = zip(shapes, wanted, dtypes, strict=True)
    return tuple([problem.x.new_empty(shape if needed else 0, dtype=dtype) for shape, needed, dtype in rows])


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, summed, early = Problem(*arguments[:-2]), *arguments[-2:]
    x, wide = problem.x, widened(problem.x.dtype)
    gradients = _like(problem, early, (wide, sum_dtype(x, problem.matrix), wide))
    return x.new_empty(() if summed else x.shape[0], dtype=wide), *gradients


def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    problem, wanted = Problem(*arguments[:-1]), arguments[-1]
    with torch.autocast(grad.device.type, enabled=False):
        _, gradients = sweep(problem, grad * problem.scale, wanted)
    return tuple([gradient.to(problem.x.dtype) for gradient in gradients])


def _fake_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _like(problem := Problem(*arguments[:-1]), arguments[-1], [problem.x.dtype] * 3)


def _save(needed: Sequence[bool], inputs: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    return *inputs[:-2], *results[1:], inputs[-1], needed[:3]


def _differentiably(grad: Tensor, problem: Problem, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """Aliases keep apart the gradients of inputs that depend on each other, as with tied weights."""
    create_graph, wide = torch.is_grad_enabled(), grad.dtype
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        wider: list[Any] = [one if one is None else one.view_as(one).to(wide) for one in (*problem[:3], problem.weight)]
        losses = expression(problem._replace(x=wider[0], matrix=wider[1], bias=wider[2], weight=wider[3]), "none")
    inputs = list(itertools.compress(wider, wanted))
    found = iter(torch.autograd.grad(losses, inputs, grad.expand_as(losses), create_graph=create_graph))
    return [next(found).to(problem.x.dtype) if needed else None for needed in wanted]


def _differentiate(grad: Tensor, *saved: Any) -> Sequence[Tensor | None]:
    problem, gradients, (early, wanted) = Problem(*saved[:-5]), saved[-5:-2], saved[-2:]
    if needs_decomposed_backward(grad):
        return _differentiably(grad, problem, wanted)
    if any([needed and not made for needed, made in zip(wanted, early, strict=True)]):
        return _backward_op(grad.expand(problem.x.shape[0]), *problem, wanted)
    dtype = problem.x.dtype
    factor = grad * (problem.scale / _unit(dtype))
    return [_scaled(one, factor, dtype) if needed else None for one, needed in zip(gradients, wanted, strict=True)]


_forward_op = define(
    f"linear_cross_entropy({_PROBLEM}, bool summed, bool[3] early) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    Gradient(_save, _differentiate),
).overload
_backward_op = define(
    f"linear_cross_entropy_backward(Tensor grad, {_PROBLEM}, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
).overload
_scaled = define(
    "scaled_gradient(Tensor x, Tensor factor, ScalarType dtype) -> Tensor",
    lambda x, factor, dtype: torch.mul(x, factor.view([1] * x.dim()), out=x.new_empty(x.shape, dtype=dtype)),
    lambda x, factor, dtype: x.new_empty(x.shape, dtype=dtype),
    standalone=True,
).overload


def loss(problem: Problem, reduction: str, dtype: torch.dtype) -> Tensor:
    """Of a valid call, whose `x` has any leading dimensions, and the dtype of its `matrix` and `bias`."""
    x, matrix, bias, shaped, weight = problem[:5]
    target, summed = shaped.reshape(-1), reduction != "none"
    # Class weights may be of any size, so in fp16 they need the real upstream gradient.
    is_early = summed and torch.is_grad_enabled() and (weight is None or x.dtype != torch.float16)
    early = [is_early and one is not None and one.requires_grad for one in (x, matrix, bias)]
    result = _forward_op(x.reshape(-1, x.shape[-1]), matrix, bias, target, *problem[4:], summed, early)[0]
    if reduction == "mean":
        total_weight = row_weights(target, weight, problem.ignored, result.dtype).sum()
        # With every target ignored the mean is NaN, and its gradient zero.
        result = result.where((target != problem.ignored).any(), 0) / total_weight
    return (result if summed else result.view(shaped.shape)).to(dtype)
