"""The ops that are taken apart before a graph is partitioned, so that their parts can fuse and be recomputed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from .._base.dtypes import FLOATS, HALVES, widened
from .._compat.torch_compiler import pytorchs_decompositions, save_always
from .._compat.torch_symbols import hint_of, is_zero
from .._custom_ops.dropout_mask import dropout_mask
from ..ops.engines.fused import MAX_WIDTH

aten = torch.ops.aten

Decomposition = Callable[..., Any]
"""Returns `NotImplemented` to keep the op whole."""

_ALWAYS = """
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm
    native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward native_group_norm native_group_norm_backward
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward
    native_dropout_backward slice_backward select_backward stack glu glu_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward binary_cross_entropy_with_logits rsub tril triu isinf nan_to_num
    _prelu_kernel _prelu_kernel_backward detach transpose unbind
"""
_NORMS = {"native_layer_norm": 1, "native_layer_norm_backward": 2, "_fused_rms_norm": 1, "_fused_rms_norm_backward": 2}
"""With the position of the normalised shape."""
_SOFTMAXES = {"_log_softmax": 1, "_softmax_backward_data": 2, "_log_softmax_backward_data": 2}
"""With the position of the dimension."""


def _fits_in_registers(sizes: Sequence[Any]) -> bool:
    return math.prod([hint_of(size, MAX_WIDTH) for size in sizes]) <= MAX_WIDTH


def _only_if(decompose: Decomposition, is_wanted: Callable[[Sequence[Any]], bool]) -> Decomposition:
    return lambda *arguments, **keywords: decompose(*arguments, **keywords) if is_wanted(arguments) else NotImplemented


def _is_short_row(x: Tensor, dim: int) -> bool:
    return (
        x.dim() > 0
        and not any(map(is_zero, x.shape))
        and dim % x.dim() == x.dim() - 1
        and _fits_in_registers(x.shape[-1:])
    )


def _softmax(x: Tensor, dim: int, dtype: torch.dtype, is_safe: bool = False) -> Tensor:
    """A safe one gives zeros for a row that is all -inf."""
    wide = x.to(widened(x.dtype))
    peak = wide.amax(dim, keepdim=True)
    terms = (wide - peak).exp()
    result = terms * terms.sum(dim, keepdim=True).reciprocal()
    return (result.masked_fill(peak == -math.inf, 0) if is_safe else result).to(dtype).contiguous()


def _dropout(x: Tensor, ratio: float, training: bool | None) -> Any:
    if training is False or not isinstance(ratio, float) or not 0 < ratio < 1 or x.dtype not in FLOATS:
        return NotImplemented
    seed = torch.randint(2**63 - 1, (1,), device=x.device)
    mask = dropout_mask(seed, 0, x.shape, ratio)
    return x * mask * (1 / (1 - ratio)), mask


def share_seeds(graph: Graph) -> None:
    """Draw the seeds of all dropouts at once. They are saved, so a recomputed mask needs no random state."""
    masks = graph.find_nodes(op="call_function", target=dropout_mask)
    for device in dict.fromkeys([mask.meta["val"].device for mask in masks]):
        own = [mask for mask in masks if mask.meta["val"].device == device]
        seeds = own[0].args[0]
        seeds.update_arg(1, [len(own)])
        with (example := seeds.meta["val"]).fake_mode:
            seeds.meta["val"] = example.new_empty(len(own))
        for mask in own:
            mask.meta["one_seed"] = example
        save_always(seeds)
        for which, mask in enumerate(own[1:], 1):
            unused = mask.args[0]
            mask.args = seeds, which, *mask.args[2:]
            graph.erase_node(unused)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """A cache starts out as an empty tensor."""
    filled = [tensor for tensor in tensors if not any(map(is_zero, tensor.shape))]
    is_alike = all([tensor.dtype == tensors[0].dtype for tensor in tensors])
    return torch.cat(filled, dim) if is_alike and 0 < len(filled) < len(tensors) else NotImplemented


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """cuDNN adds a bias in a pass of its own."""
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (x.dim() - 2))


def _is_better_exchanged(weight: Tensor) -> bool:
    """Few outputs from inputs that fill no whole tile. cuDNN's choice of kernel for that can be ten times slower."""
    outputs, inputs, *window = [hint_of(size, 1) for size in weight.shape]
    return (
        weight.dtype in HALVES
        and len(window) == 2
        and outputs <= 64 < inputs < 256
        and inputs % 64 > 0
        and window != [1, 1]
    )


def _exchanged_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Tensor | None:
    """At stride 1, the gradient and the input can change places. That mirrors the window and swaps the channels."""
    _, stride, padding, dilation, is_transposed, output_padding, groups = options
    if is_transposed or groups != 1 or any([step != 1 for step in stride]) or not _is_better_exchanged(weight):
        return None
    # A list of one number stands for both axes.
    rest = [dilation[end] * (size - 1) - padding[end] for end, size in zip((0, -1), weight.shape[2:], strict=True)]
    if min(rest) < 0:
        return None
    options = None, stride, rest, dilation, False, output_padding, 1, [False, True, False]
    return aten.convolution_backward(x, grad, weight.transpose(0, 1), *options)[1].transpose(0, 1).flip(2, 3)


def _convolution_backward(grad: Tensor, *arguments: Any) -> Any:
    *options, (for_x, for_weight, for_bias) = arguments
    exchanged = _exchanged_weight_gradient(grad, *options) if for_weight else None
    if exchanged is None and not for_bias:
        return NotImplemented
    wanted = [for_x, for_weight and exchanged is None, False]
    d_x, d_weight, _ = aten.convolution_backward(grad, *options, wanted) if any(wanted) else [None] * 3
    return d_x, d_weight if exchanged is None else exchanged, grad.sum([0, *range(2, grad.dim())]) if for_bias else None


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order != 2 or dtype is not None or x.dtype not in FLOATS:
        return NotImplemented
    wide = x.to(widened(x.dtype))
    return (wide * wide).sum(dim, keepdim).sqrt().to(x.dtype)


def _unique(x: Tensor, is_sorted: bool = True, return_inverse: bool = False) -> Any:
    """torch 2.11 has no fake of it, so it runs it on zeros and takes every result to have one element."""
    return aten._unique2(x, is_sorted, return_inverse)[:2]


def _table() -> dict[Any, Decomposition]:
    table = pytorchs_decompositions(_ALWAYS.split())
    for name, at in _NORMS.items():
        for op, decompose in pytorchs_decompositions([name]).items():
            table[op] = _only_if(decompose, lambda given, at=at: _fits_in_registers(given[at]))  # type: ignore[misc]
    for name, at in _SOFTMAXES.items():
        for op, decompose in pytorchs_decompositions([name]).items():
            table[op] = _only_if(decompose, lambda given, at=at: _is_short_row(given[0], given[at]))  # type: ignore[misc]
    return table | {
        aten._softmax.default: _only_if(
            lambda x, dim, to_float: _softmax(x, dim, torch.float32 if to_float else x.dtype),
            lambda given: _is_short_row(*given[:2]),
        ),
        aten._safe_softmax.default: _only_if(
            lambda x, dim, dtype=None: _softmax(x.to(dtype or x.dtype), dim, dtype or x.dtype, is_safe=True),
            lambda given: _is_short_row(*given[:2]),
        ),
        aten.native_dropout.default: _dropout,
        aten.cat.default: _cat,
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
        aten.linalg_vector_norm.default: _vector_norm,
        aten._unique.default: _unique,
    }


DECOMPOSITIONS = _table()
