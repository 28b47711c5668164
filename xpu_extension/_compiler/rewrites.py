"""Calls in Dynamo's graph that get another spelling before autograd sees them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from .._base.dtypes import FLOATS, widened
from .._compat.torch_compiler import without_python_decompositions
from .._compat.torch_symbols import is_zero

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


def _is_ordinary(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Any other call keeps PyTorch's ops, and so their errors."""
    if type(x) is not type(target) or x.dtype not in FLOATS or target.dtype != torch.int64 or x.dim() < 2:
        return False
    if any(map(is_zero, x.shape)) or target.shape != (x.shape[0], *x.shape[2:]):
        return False
    return weight is None or (
        weight.shape == x.shape[1:2] and (weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))
    )


def _cross_entropy(dtype: torch.dtype, *arguments: Any, **keywords: Any) -> Tensor:
    """On class indices, as maps and sums. Neither the log-probabilities nor a one-hot gradient then reach memory.

    A plain `Tensor` is no traced one, so nothing would fuse those.
    """
    (call := _CROSS_ENTROPY.bind(*arguments, **keywords)).apply_defaults()
    x, target, weight, size_average, ignored, reduce, reduction, smoothing = call.args
    is_current = size_average is None and reduce is None and isinstance(smoothing, int | float)
    if type(x) is Tensor or not is_current or not _is_ordinary(x, target, weight):
        return F.cross_entropy(*arguments, **keywords)
    classes, wide, counted = x.shape[1], widened(x.dtype), target != ignored
    weights = x.new_ones(classes, dtype=wide) if weight is None else weight.detach().to(wide)
    # This looks each target's weight up, and fails as eager does on one that is out of range.
    table = (-weights).expand(target.numel(), -1)
    own_weight = F.nll_loss(table, target.flatten(), ignore_index=ignored, reduction="none").view(target.shape)
    per_class = (-1, *[1] * (x.dim() - 2))
    is_target = torch.arange(classes, device=x.device).view(per_class) == target.unsqueeze(1)
    x = x.to(wide)
    shifted = x - x.detach().amax(1, keepdim=True)
    log_sum = shifted.exp().sum(1).log()
    losses = (log_sum - shifted.where(is_target, 0).sum(1)) * own_weight
    if smoothing > 0:
        even = log_sum * weights.sum() - (shifted * weights.view(per_class)).sum(1)
        losses = (1 - smoothing) * losses + smoothing / classes * even
    losses = losses.where(counted, 0)
    if reduction != "none":
        losses = losses.sum() / own_weight.sum() if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _whole(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """PyTorch would spell it out in indexing, whose gradient takes atomics."""
    with without_python_decompositions():
        return function(*arguments, **keywords)


def _attention(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """Libraries leave out a mask that hides nothing, but under a compiler they expand one along the keys.

    PyTorch's fused kernels refuse that layout, and its other way holds all scores in fp32.
    """

    def dense(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != torch.bool or value.dim() == 0 or value.stride(-1) != 0:
            return value
        return value.contiguous()

    return function(*map(dense, arguments), **{name: dense(value) for name, value in keywords.items()})


@functools.cache
def _named(function: Callable[..., Tensor], first: Any, name: str) -> Callable[..., Tensor]:
    bound = functools.partial(function, first)
    vars(bound).update(__name__=name, __module__=__name__)
    return bound


def rewritten(module: GraphModule) -> GraphModule:
    """The module's graph is changed. Returns a module that runs the new one."""
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        if node.target is F.cross_entropy and node.op == "call_function" and isinstance(example, Tensor):
            node.target = _named(_cross_entropy, example.dtype, "cross_entropy")
        elif node.target is F.interpolate:
            node.target = _named(_whole, F.interpolate, "interpolate")
        elif node.target is F.scaled_dot_product_attention:
            node.target = _named(_attention, F.scaled_dot_product_attention, "attention")
    module.recompile()
    return module
