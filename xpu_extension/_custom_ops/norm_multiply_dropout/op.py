"""`torch.ops.xpu_extension.norm_multiply_dropout` and its backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.dtypes import widened
from ..._compat.torch_api import needs_decomposed_backward
from ..._compat.torch_onnx import decompose_for_onnx
from ..define import define
from . import decomposition


def _fake_forward(
    x: Tensor, u: Tensor, weight: Any, bias: Any, seed: Tensor | None, eps: float, ratio: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    mean, rstd = (x.new_empty((*x.shape[:-1], 1), dtype=widened(x.dtype)) for _ in range(2))
    mask = x.new_empty((0,) if seed is None else decomposition.mask_shape(x), dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=dtype), mean, rstd, mask


def _fake_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sources: Sequence[Tensor] = x, *rest[:3]
    return tuple(
        source.new_empty(source.shape) if needed else x.new_empty(0)
        for source, needed in zip(sources, rest[-1], strict=True)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, u, weight, bias, seed, ctx.eps, ctx.ratio, _ = inputs
    _, mean, rstd, mask = output
    ctx.save_for_backward(x, u, weight, bias, mean, rstd, None if seed is None else mask)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    x, u, weight, bias, mean, rstd, mask = ctx.saved_tensors
    backward = _backward.overload
    if needs_decomposed_backward(grad):
        backward, (mean, rstd) = decomposition.backward, decomposition.statistics(x, ctx.eps)
    return backward(grad, x, u, weight, bias, mean, rstd, mask, ctx.ratio, ctx.needs_input_grad[:4])


forward_op = define(
    "norm_multiply_dropout(Tensor x, Tensor u, Tensor? weight, Tensor? bias, Tensor? seed, float eps, float ratio, "
    "ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    decomposition.forward,
    _fake_forward,
    _save,
    _differentiate,
    standalone=True,
).overload
_backward = define(
    "norm_multiply_dropout_backward(Tensor grad, Tensor x, Tensor u, Tensor? weight, Tensor? bias, Tensor mean, "
    "Tensor rstd, Tensor? mask, float ratio, bool[4] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    decomposition.backward,
    _fake_backward,
    standalone=True,
)
decompose_for_onnx(forward_op, decomposition.forward)
