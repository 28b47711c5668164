"""The output layer's call, and when deferring it pays."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.torch_api import hide_from_dynamo, is_in_checkpoint, is_plain_eager
from .._custom_ops.linear_cross_entropy.api import product_dtype
from .._runtime import blocks
from .._runtime.report import Outcome
from .recipe import Factors, Recipe, View
from .source import Source, Tally
from .tensor import DeferredLogits

_FEWEST_LOGITS = 2**24
"""Fewer take less time on the device than deferring does on the host."""


def is_large(rows: int, features: int, classes: int) -> bool:
    """With fewer rows than features, the copy of the weight is larger than the logits."""
    return rows >= features and rows * classes >= _FEWEST_LOGITS


def pays(rows: int, features: int, classes: int, device: torch.device, trains: bool, insist: bool) -> bool:
    """The interpreter is for checking, so on the CPU small models have to be deferred too."""
    if insist or device.type == "cpu":
        return trains or rows >= features
    return is_large(rows, features, classes)


class _Layer(torch.autograd.Function):
    """Its backward pass has work only if something other than a deferred loss has used the logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, source: Source) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, matrix)
        blank = torch.empty((*x.shape[:-1], len(matrix)), dtype=x.dtype, device="meta")
        return DeferredLogits.of(source, View(Recipe(blank, len(matrix)), blank))

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, matrix), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        return (
            (rows @ matrix).view(x.shape) if wanted[0] else None,
            rows.T @ x.view(len(rows), -1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


def _obstacle(x: Tensor, matrix: Tensor, bias: Tensor | None, insist: bool) -> str | None:
    if not is_plain_eager():
        return "under a mode or a transform"
    if product_dtype(x, matrix, bias) is None:
        return "not plain floating-point tensors"
    classes, features = matrix.shape
    trains = torch.is_grad_enabled() and any([one.requires_grad for one in (x, matrix, bias) if one is not None])
    if classes <= features or not pays(x.numel() // features, features, classes, x.device, trains, insist):
        return "too small to gain"
    if is_in_checkpoint():
        return "inside a checkpoint"  # whose second pass might choose otherwise
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "in a CUDA graph"  # whose replays would leave forced values stale
    return None


@hide_from_dynamo
def deferred_linear(
    x: Tensor, matrix: Tensor, bias: Tensor | None, insist: bool, outcomes: Counter[Outcome] | None = None
) -> Tensor:
    """`F.linear`, with the result deferred where that pays, or in training if the user has chosen to `insist`."""
    block, tally = blocks.current(), Tally(outcomes)
    obstacle = _obstacle(x, matrix, bias, insist) if block.backend or blocks.is_default(block) else "turned off"
    tally.count(obstacle)
    if obstacle:
        return F.linear(x, matrix, bias)
    # The optimizer will change the weight, and FSDP may free it, while the logits can still be asked for.
    dtype = product_dtype(x, matrix, bias)
    x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    factors = Factors(x, matrix.to(dtype, copy=True), None if bias is None else bias.to(dtype, copy=True))
    logits = _Layer.apply(*factors, source := Source(factors, tally))
    source.node = logits.grad_fn
    return logits
