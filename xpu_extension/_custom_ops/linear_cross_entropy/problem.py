"""The arguments of a call, and its result in PyTorch's own ops."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Problem(NamedTuple):
    """The logits are `scale * linear(x, matrix, bias)`, capped if there is a `softcap`."""

    x: Tensor
    matrix: Tensor
    bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignored: int
    smoothing: float
    scale: float
    softcap: float | None


def scores(z: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = z if scale == 1 else z * scale
    return z if softcap is None else softcap * (z / softcap).tanh()


def expression(problem: Problem, reduction: str) -> Tensor:
    """It holds all the logits. The target may also be probabilities, with the classes last."""
    x, matrix, bias, target, weight, ignored, smoothing, scale, softcap = problem
    logits = scores(F.linear(x, matrix, bias), scale, softcap)
    if logits.dim() > 2:
        target = target.movedim(-1, 1) if getattr(target, "shape", None) == logits.shape else target
        logits = logits.movedim(-1, 1)
    return F.cross_entropy(logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
