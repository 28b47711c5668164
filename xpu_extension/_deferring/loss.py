"""Cross entropy on deferred logits: `linear_cross_entropy` on their factors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.torch_api import hide_from_dynamo, is_in_checkpoint, is_plain_eager
from .._compat.torch_subclasses import follows_plainly
from .._custom_ops.linear_cross_entropy.api import loss_dtype
from .._custom_ops.linear_cross_entropy.op import loss
from .._custom_ops.linear_cross_entropy.problem import Problem
from .recipe import Factors, View
from .source import Source, Watch


class _Route(torch.autograd.Function):
    """Sends a loss's gradient straight to the factors, or through the logits if something has since asked to see it."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, logits: Tensor, watch: Watch, of_logits: Callable[..., Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.watch, ctx.of_logits = watch, of_logits
        return fused.clone()

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or (factors := ctx.watch.requested()) is None:
            return grad, None, None, None
        return None, ctx.of_logits(factors, grad), None, None


def cross_entropy(
    logits: Tensor,
    source: Source,
    view: View,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | str:
    """Or what has to force the logits."""
    trains = logits.requires_grad and torch.is_grad_enabled()
    if trains and source.watch.factors is not None:
        return "a request for their gradient"
    if trains and not follows_plainly(logits, source.node):
        return "a custom gradient"
    if not is_plain_eager():
        return "a mode or a transform"
    if is_in_checkpoint():
        return "a checkpoint"  # by whose second pass something else might have forced them
    unusual = "an unusual cross_entropy"
    if view.class_dim() != int(logits.dim() > 1) or size_average is not None or reduce is not None:
        return unusual
    (x, matrix, bias), recipe = source.factors, view.recipe
    with torch.set_grad_enabled(trains):
        if recipe.offset is not None:
            bias = (recipe.offset if bias is None else bias + recipe.offset).to(x.dtype)
        options = ignore_index, label_smoothing, recipe.form.scale, recipe.form.outer
        problem = Problem(view.inputs(x), matrix, bias, target, weight, *options)
        if (dtype := loss_dtype(problem, reduction, logits.dtype)) is None:
            return unusual
        fused = loss(problem, reduction, dtype)
    if not trains:
        return fused
    tally, labels = source.tally, (target, weight if weight is None else weight.to(dtype))

    def of_logits(factors: Factors, grad: Tensor) -> Tensor:
        tally.count("forced by a request for their gradient")
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            values = view.evaluate(factors)
            again = F.cross_entropy(values.to(dtype), *labels, None, ignore_index, None, reduction, label_smoothing)
        return torch.autograd.grad(again, values, grad, create_graph=create_graph)[0]

    return _Route.apply(fused, logits, source.watch, of_logits)
