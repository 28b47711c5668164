"""`fused_norm`, `channels_last_norm` and their backwards.

Both normalise some view of x over some of its dimensions, so that a `_View` is all that tells them apart here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import widened
from .._compat.torch_api import needs_decomposed_backward
from .._launchers.gradients import Gradient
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


def _decomposed_forward(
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


def _decomposed_backward(
    view_of: Callable[..., _View],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    output_mask: Sequence[bool],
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
        grad_dot = (h * n).mean(view.dims, keepdim=True)
        d_x = (h - h.mean(view.dims, keepdim=True) if view.centre else h) * rstd - n * (grad_dot * rstd)
        # A batched gradient cannot be copied into a plain tensor.
        return d_x.reshape(x.shape).to(x.dtype) if needs_decomposed_backward(grad) else _laid_out_as(x, d_x, x.dtype)

    def of_parameter(terms: Tensor) -> Tensor:
        return terms.sum_to_size(view.parameter_shape).reshape(-1).to(dtype, copy=True)

    gradients = of_input, lambda: of_parameter(grad * n), lambda: of_parameter(grad)
    return tuple(find() if needed else x.new_empty(0) for find, needed in zip(gradients, output_mask, strict=True))


def _save(needed: Sequence[bool], inputs: Sequence[Any], results: Sequence[Tensor]) -> tuple[Any, ...]:
    x, weight, bias, eps, _, *options = inputs
    dtype = x.dtype if weight is None else weight.dtype
    if bias is not None and bias.dtype != dtype:
        dtype = torch.promote_types(dtype, bias.dtype)
    return x, weight, *results[1:], needed[:3], eps, dtype, *options


def _define(name: str, options: str, view_of: Callable[..., _View]) -> Callable[..., Tensor]:
    rest = f"float eps, ScalarType dtype, {options}) -> (Tensor, Tensor, Tensor)"
    decomposed = functools.partial(_decomposed_backward, view_of)
    backward = define(
        f"{name}_backward(Tensor grad, Tensor x, Tensor? weight, Tensor mean, Tensor rstd, bool[3] wanted, {rest}",
        lambda *args: decomposed(*args),
    )
    return define(
        f"{name}(Tensor x, Tensor? weight, Tensor? bias, {rest}",
        lambda *args: _decomposed_forward(view_of, *args),
        gradient=Gradient(_save, decomposed, backward.overload),
    ).eager


row_norm = _define("fused_norm", "int dim, bool centre, bool plus_one", _rows)
channels_last_norm = _define("channels_last_norm", "int groups", _groups)
