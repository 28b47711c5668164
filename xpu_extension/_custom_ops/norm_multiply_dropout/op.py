"""`torch.ops.xpu_extension.norm_multiply_dropout` and its backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.dtypes import widened
from ..._compat.torch_onnx import decompose_for_onnx
from ..._launchers.gradients import Gradient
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


def _save(needed: Sequence[bool], inputs: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    x, u, weight, bias, seed, _, ratio, _ = inputs
    _, mean, rstd, mask = results
    return x, u, weight, bias, mean, rstd, None if seed is None else mask, ratio, needed[:4]


def _differentiably(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    u, weight, bias, _, _, mask, ratio, wanted, eps = rest
    return decomposition.backward(grad, x, u, weight, bias, *decomposition.statistics(x, eps), mask, ratio, wanted)


_backward = define(
    "norm_multiply_dropout_backward(Tensor grad, Tensor x, Tensor u, Tensor? weight, Tensor? bias, Tensor mean, "
    "Tensor rstd, Tensor? mask, float ratio, bool[4] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    decomposition.backward,
    _fake_backward,
    standalone=True,
)
forward_op = define(
    "norm_multiply_dropout(Tensor x, Tensor u, Tensor? weight, Tensor? bias, Tensor? seed, float eps, float ratio, "
    "ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    decomposition.forward,
    _fake_forward,
    Gradient(_save, _differentiably, _backward.overload, kept=(5,)),
    standalone=True,
).overload
decompose_for_onnx(forward_op, decomposition.forward)
