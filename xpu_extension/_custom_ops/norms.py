"""`fused_norm`, `channels_last_norm` and their backwards: their forms in ATen ops, and autograd.

Both normalise some view of x over some of its dimensions, so that a `_View` is all that tells them apart here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import widened
from .._compat.torch_api import hide_from_dynamo, needs_composed_backward
from .define import define


class _View(NamedTuple):
    shape: Sequence[int]
    dims: list[int]
    parameter_shape: Sequence[int]
    centre: bool = True
    plus_one: bool = False

    def scale(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        weight = weight.to(dtype).reshape(self.parameter_shape)
        return weight + 1 if self.plus_one else weight

    def standardise(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        x = x.to(widened(x.dtype)).reshape(self.shape)
        mean = x.mean(self.dims, keepdim=True) if self.centre else x.new_empty(0)
        x = x - mean if self.centre else x
        rstd = ((x * x).mean(self.dims, keepdim=True) + eps).rsqrt()
        return x * rstd, mean, rstd


def _rows(x: Tensor, dim: int, centre: bool, plus_one: bool) -> _View:
    return _View(x.shape, [dim], [size if index == dim else 1 for index, size in enumerate(x.shape)], centre, plus_one)


def _groups(x: Tensor, groups: int) -> _View:
    split = groups, x.shape[1] // groups
    return _View((len(x), *split, *x.shape[2:]), list(range(2, x.dim() + 1)), (1, *split, *[1] * (x.dim() - 2)))


def _laid_out_as(x: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(x, dtype=dtype).copy_(values.reshape(x.shape))


def _composed_forward(
    view_of: Callable[..., _View],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    *options: Any,
) -> tuple[Tensor, ...]:
    view = view_of(x, *options)
    y, mean, rstd = view.standardise(x, eps)
    y = y if weight is None else y * view.scale(weight, y.dtype)
    y = y if bias is None else y + bias.reshape(view.parameter_shape)
    return _laid_out_as(x, y, dtype), mean.flatten().contiguous(), rstd.flatten().contiguous()


def _composed_backward(
    view_of: Callable[..., _View],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    wanted: Sequence[bool],
    eps: float,
    dtype: torch.dtype,
    *options: Any,
) -> tuple[Tensor, ...]:
    """It takes the statistics from x again, so that it can be differentiated."""
    view = view_of(x, *options)
    n, _, rstd = view.standardise(x, eps)
    grad = grad.to(n.dtype).reshape(view.shape)

    def of_input() -> Tensor:
        h = grad if weight is None else grad * view.scale(weight, n.dtype)
        slope = (h * n).mean(view.dims, keepdim=True)
        d_x = (h - h.mean(view.dims, keepdim=True) if view.centre else h) * rstd - n * (slope * rstd)
        # A batched gradient cannot be copied into a plain tensor.
        return d_x.reshape(x.shape).to(x.dtype) if needs_composed_backward(grad) else _laid_out_as(x, d_x, x.dtype)

    def of_parameter(terms: Tensor) -> Tensor:
        return terms.sum_to_size(view.parameter_shape).reshape(-1).to(dtype, copy=True)

    gradients = of_input, lambda: of_parameter(grad * n), lambda: of_parameter(grad)
    return tuple(find() if needed else x.new_empty(0) for find, needed in zip(gradients, wanted, strict=True))


class Norm:
    """Calling it with (x, weight, bias, eps, the result's dtype, *options) is differentiable."""

    def __init__(self, name: str, options: str, view_of: Callable[..., _View]) -> None:
        def forward(*args: Any) -> tuple[Tensor, ...]:
            return _composed_forward(view_of, *args)

        def backward(*args: Any) -> tuple[Tensor, ...]:
            return _composed_backward(view_of, *args)

        rest = f"float eps, ScalarType dtype, {options}) -> (Tensor, Tensor, Tensor)"
        saved = "Tensor x, Tensor? weight, Tensor mean, Tensor rstd"
        self.forward = define(f"{name}(Tensor x, Tensor? weight, Tensor? bias, {rest}", forward, forward)
        self.backward = define(f"{name}_backward(Tensor grad, {saved}, bool[3] wanted, {rest}", backward, backward)
        self.composed_backward = backward

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        if torch.is_grad_enabled() and any(
            [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        ):
            return FusedNorm.apply(x, weight, bias, self, rest)
        return self.forward(x, weight, bias, *rest)[0]


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm, rest: Any) -> Tensor:
        y, mean, rstd = norm.forward(x, weight, bias, *rest)
        ctx.save_for_backward(x, weight, mean, rstd)
        dtype = x.dtype if weight is None else weight.dtype
        if bias is not None and bias.dtype != dtype:
            dtype = torch.promote_types(dtype, bias.dtype)
        ctx.norm, ctx.rest = norm, (rest[0], dtype, *rest[2:])
        return y

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:3]
        backward = ctx.norm.composed_backward if needs_composed_backward(grad) else ctx.norm.backward
        gradients = backward(grad, *ctx.saved_tensors, wanted, *ctx.rest)
        return *(d if needed else None for d, needed in zip(gradients, wanted, strict=True)), None, None


row_norm = Norm("fused_norm", "int dim, bool centre, bool plus_one", _rows)
channels_last_norm = Norm("channels_last_norm", "int groups", _groups)
