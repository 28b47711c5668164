"""dropout(layer_norm(x) * u), the gating step of HSTU recommenders, as a function and as a module."""

import numbers

import torch
from torch import Tensor, nn

from .._dtypes import HALVES
from .gating_op import forward_op

_AUTOCAST_TYPES = (*HALVES, torch.float32)


def norm_multiply_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    training: bool = True,
) -> Tensor:
    """`dropout(layer_norm(x, weight, bias, eps) * u)` over the last dimension, in one pass each way.

    On a GPU it runs Triton kernels inside or outside `use_open_triton`. The mask follows PyTorch's generator.

    Args:
        x: A floating-point tensor of shape (..., width).
        u: The gate, with the shape and dtype of `x`. Under autocast the dtypes may differ.
        weight: None, or of shape (width,), with the dtype of `x` or float32 beside a half-precision `x`.
        bias: Likewise.
        eps: Added to the variance.
        dropout_ratio: The share of elements to drop, from 0 to 1.
        training: False drops nothing.
    """
    _check_numbers(eps, dropout_ratio)
    if not isinstance(x, Tensor) or x.dtype not in (*_AUTOCAST_TYPES, torch.float64):
        raise TypeError(f"x must be a float16, bfloat16, float32 or float64 tensor, not {_kind(x)}")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    autocast = x.dtype in _AUTOCAST_TYPES and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    _check_tensor("u", u, x, x.shape, _AUTOCAST_TYPES if autocast else (x.dtype,))
    parameter_types = _AUTOCAST_TYPES if autocast else (x.dtype, torch.float32) if x.dtype in HALVES else (x.dtype,)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            _check_tensor(name, parameter, x, x.shape[-1:], parameter_types)

    # On a GPU, autocast runs a layer norm in fp32.
    dtype = torch.float32 if u.dtype != x.dtype or (autocast and x.device.type != "cpu") else x.dtype
    # A seed that lives on the device changes with each replay of a captured graph.
    seed = torch.randint(2**62, (1,), device=x.device) if training and dropout_ratio > 0 else None
    return forward_op(x, u, weight, bias, seed, float(eps), float(dropout_ratio), dtype)[0]


class NormMultiplyDropout(nn.Module):
    """`norm_multiply_dropout` with its own `weight` and `bias`, which are named and start as `nn.LayerNorm`'s do."""

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        dropout_ratio: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(width, int):
            raise TypeError(f"width must be an integer, not {_kind(width)}")
        if width < 1:
            raise ValueError(f"width must be positive, not {width}")
        _check_numbers(eps, dropout_ratio)
        self.width, self.eps, self.dropout_ratio = width, eps, dropout_ratio
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(width, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        return norm_multiply_dropout(x, u, self.weight, self.bias, self.eps, self.dropout_ratio, self.training)

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}, dropout_ratio={self.dropout_ratio}"


NormMultiplyDropout.__module__ = "xpu_extension"  # the name that a pickled model stores


def _check_numbers(eps: float, dropout_ratio: float) -> None:
    for name, value in (("eps", eps), ("dropout_ratio", dropout_ratio)):
        if not isinstance(value, (int, float, numbers.Real)):
            raise TypeError(f"{name} must be a number, not {_kind(value)}")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    if not 0 <= dropout_ratio <= 1:
        raise ValueError(f"dropout_ratio must be from 0 to 1, but is {dropout_ratio}")


def _check_tensor(name: str, tensor: Tensor, x: Tensor, shape: torch.Size, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))} to match x, not {_kind(tensor)}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)} to match x, not {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on {x.device} with x, not on {tensor.device}")


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__
