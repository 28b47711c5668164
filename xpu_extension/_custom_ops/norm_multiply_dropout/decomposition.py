"""norm_multiply_dropout in ATen ops, for the CPU, for double backward, and wherever its kernels cannot run.

It draws the same mask as the kernels in ops/norm/norm_multiply_dropout.py, so a recomputation agrees anywhere.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.dtypes import widened
from ..philox import LOW_WORD, philox


def mask_shape(x: Tensor) -> tuple[int, ...]:
    return *x.shape[:-1], (x.shape[-1] + 31) // 32 * 4


def _draw(x: Tensor, seed: Tensor, ratio: float) -> Tensor:
    shape = mask_shape(x)
    row = torch.arange(math.prod(shape[:-1]), device=x.device)[:, None]
    place = torch.arange(shape[-1], device=x.device)
    words = philox(seed, (place, row & LOW_WORD, row >> 32, torch.zeros_like(seed)))
    mask = torch.zeros(len(row), shape[-1], dtype=torch.uint8, device=x.device)
    for bit in range(8):
        half = (words[bit // 2] >> (bit % 2 * 16)) & 0xFFFF
        mask |= (half >= round(ratio * 65536)).to(torch.uint8) << bit
    return mask.view(shape)


def _dropped(values: Tensor, mask: Tensor | None, ratio: float) -> Tensor:
    if mask is None:
        return values
    bits = (mask[..., None] >> torch.arange(8, dtype=torch.uint8, device=mask.device)) & 1
    return values * bits.flatten(-2)[..., : values.shape[-1]] * (1 / (1 - ratio) if ratio < 1 else 0.0)


def _affine(n: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    n = n if weight is None else n * weight
    return n if bias is None else n + bias


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def forward(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    ratio: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    n, mean, rstd = torch.native_layer_norm(x.to(widened(x.dtype)), x.shape[-1:], None, None, eps)
    mask = None if seed is None else _draw(x, seed, ratio)
    y = _packed(_dropped(_affine(n, weight, bias) * u, mask, ratio), dtype)
    return y, mean, rstd, x.new_empty(0, dtype=torch.uint8) if mask is None else mask


def backward(
    grad: Tensor,
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    mask: Tensor | None,
    ratio: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor, ...]:
    n = (x - mean) * rstd
    grad = _dropped(grad.to(n.dtype), mask, ratio)
    g = grad * u
    h = _affine(g, weight, None)
    by_row = math.prod(x.shape[:-1]), x.shape[-1]
    gradients = (
        (h - h.mean(-1, keepdim=True) - n * (h * n).mean(-1, keepdim=True)) * rstd,
        grad * _affine(n, weight, bias),
        (g * n).reshape(by_row).sum(0),
        g.reshape(by_row).sum(0),
    )
    return tuple(
        _packed(gradient, source.dtype) if needed and source is not None else x.new_empty(0)
        for gradient, source, needed in zip(gradients, (x, u, weight, bias), output_mask, strict=True)
    )


def expression(
    x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, ratio: float, dtype: torch.dtype
) -> Tensor:
    """As a user would write it, for whatever knows only PyTorch's ops. This alone draws `F.dropout`'s mask."""
    wide = widened(x.dtype)
    weight, bias = (None if parameter is None else parameter.to(wide) for parameter in (weight, bias))
    y = F.layer_norm(x.to(wide), (int(x.shape[-1]),), weight, bias, eps) * u.to(wide)
    return (F.dropout(y, ratio) if ratio else y).to(dtype)


def statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and rstd, differentiably."""
    variance, mean = torch.var_mean(x.to(widened(x.dtype)), -1, correction=0, keepdim=True)
    return mean, torch.rsqrt(variance + eps)
