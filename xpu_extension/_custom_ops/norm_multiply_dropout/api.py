"""dropout(layer_norm(x) * u), the gating step of HSTU recommenders, as a function and as a module."""

import numbers
import operator
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.dtypes import HALVES
from ..._compat.torch_nested import jagged_like, ragged_dim
from ..._compat.torch_onnx import is_exporting_to_onnx
from . import decomposition
from .op import forward_op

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
        x: A floating-point tensor of shape (..., width), which may be nested.
        u: The gate, with the shape and dtype of `x`. Under autocast the dtypes may differ.
        weight: None, or of shape (width,), with the dtype of `x` or float32 beside a half-precision `x`.
        bias: Likewise.
        eps: Added to the variance.
        dropout_ratio: The share of elements to drop, from 0 to 1.
        training: False drops nothing.
    """
    eps, ratio = _checked_numbers(eps, dropout_ratio)
    ratio = ratio if training else 0.0
    if isinstance(x, Tensor) and x.is_nested:
        return _nested(x, u, weight, bias, eps, ratio)
    if is_exporting_to_onnx():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # of the sizes, only the width is baked in
            return decomposition.expression(x, u, weight, bias, eps, ratio, _checked_dtype(x, u, weight, bias))
    dtype = _checked_dtype(x, u, weight, bias)
    # A DTensor has no sharding rule for the op, and its shards need the random streams that `F.dropout` gives them.
    if type(x) is not Tensor and hasattr(x, "device_mesh"):
        return decomposition.expression(x, u, weight, bias, eps, ratio, dtype)
    # A seed that lives on the device changes with each replay of a captured graph.
    seed = torch.randint(2**62, (1,), device=x.device) if ratio > 0 else None
    try:
        return forward_op(x, u, weight, bias, seed, eps, ratio, dtype)[0]
    except (NotImplementedError, TypeError):  # the two ways in which a subclass refuses an op that it does not know
        if all(tensor is None or type(tensor) in (Tensor, nn.Parameter) for tensor in (x, u, weight, bias)):
            raise
    return decomposition.expression(x, u, weight, bias, eps, ratio, dtype)


def _nested(x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, ratio: float) -> Tensor:
    """Rows are independent, so the op runs on the dense tensors inside."""
    if not isinstance(u, Tensor) or not u.is_nested or u.layout != x.layout:
        raise TypeError(f"u must be a nested tensor of layout {x.layout} to match x")
    if x.layout == torch.jagged:
        if ragged_dim(x) == x.dim() - 1:
            raise ValueError("x must not be ragged in its last dimension")
        if u.shape != x.shape:
            raise ValueError(f"u must share the offsets and the shape {tuple(x.shape)} of x, not {tuple(u.shape)}")
        return jagged_like(x, norm_multiply_dropout(x.values(), u.values(), weight, bias, eps, ratio))
    if u.size(0) != x.size(0):
        raise ValueError(f"u must hold {x.size(0)} tensors to match x, not {u.size(0)}")
    pairs = zip(x.unbind(), u.unbind(), strict=True)
    return torch.nested.as_nested_tensor([norm_multiply_dropout(*pair, weight, bias, eps, ratio) for pair in pairs])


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
        try:
            width = operator.index(width)
        except TypeError:
            raise TypeError(f"width must be an integer, not {_kind(width)}") from None
        if width < 1:
            raise ValueError(f"width must be positive, not {width}")
        self.width = width
        self.eps, self.dropout_ratio = _checked_numbers(eps, dropout_ratio)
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


def _as_float(name: str, value: Any) -> float:
    """As PyTorch does, it takes an array or a tensor of no dimensions, unless that expects a gradient."""
    if isinstance(value, (int, float)):
        return float(value)
    number = value.item() if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False) else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, not {_kind(value)}")
    return float(number)


def _checked_numbers(eps: float, dropout_ratio: float) -> tuple[float, float]:
    eps, dropout_ratio = _as_float("eps", eps), _as_float("dropout_ratio", dropout_ratio)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    if not 0 <= dropout_ratio <= 1:
        raise ValueError(f"dropout_ratio must be from 0 to 1, but is {dropout_ratio}")
    return eps, dropout_ratio


def _checked_dtype(x: Tensor, u: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """The dtype of the result."""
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
    return torch.float32 if u.dtype != x.dtype or (autocast and x.device.type != "cpu") else x.dtype


def _check_tensor(name: str, tensor: Tensor, x: Tensor, shape: torch.Size, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))} to match x, not {_kind(tensor)}")
    if tensor.is_nested:
        raise TypeError(f"{name} must not be a nested tensor")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)} to match x, not {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on {x.device} with x, not on {tensor.device}")


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__
