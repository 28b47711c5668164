"""The arguments of a typical call of an op, as meta tensors.

They follow from the schema: a tensor has the chosen shape and dtype, and anything else has its default or a plain
value of its type. `_FAMILIES` holds the exceptions, by argument name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._compat.torch_api import overload_of, schema_of
from ...ops.core.registry import Op
from .planning import META

Shape = tuple[int, ...]
Arguments = dict[str, Any]

MATRIX, IMAGES = (4096, 1024), (32, 64, 32, 32)
_PLAIN = {"int": 0, "float": 1e-5, "number": 2, "bool": False, "List[int]": [0]}


class NoTypicalCall(Exception):
    """The message says what is missing."""


@dataclass(frozen=True)
class _Input:
    """The op's main tensor, from which the others are derived."""

    shape: Shape
    dtype: torch.dtype

    def like(self, shape: Shape | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(self.shape if shape is None else shape, dtype=dtype or self.dtype, device=META)

    def statistic(self, *shape: int) -> torch.Tensor:
        return self.like(shape, torch.promote_types(self.dtype, torch.float32))

    def as_planes(self) -> tuple[int, int, int]:
        if len(self.shape) < 2:
            raise NoTypicalCall("its shape needs a batch and a channel dimension")
        return self.shape[0], self.shape[1], math.prod(self.shape[2:])


def _row_norm(x: _Input) -> Arguments:
    parameter, statistic = x.like(x.shape[-1:]), x.statistic(*x.shape[:-1], 1)
    return dict(normalized_shape=x.shape[-1:], weight=parameter, bias=parameter, mean=statistic, rstd=statistic)


def _gated_norm(x: _Input) -> Arguments:
    from ...ops.norm.norm_multiply_dropout import WORD_BITS

    mask = x.like((*x.shape[:-1], -(-x.shape[-1] // WORD_BITS) * WORD_BITS // 8), torch.uint8)
    return _row_norm(x) | dict(seed=x.like((1,), torch.int64), mask=mask, ratio=0.1)


def _group_norm(x: _Input) -> Arguments:
    samples, channels, size = x.as_planes()
    groups = math.gcd(channels, 32)
    parameter, statistic = x.like((channels,)), x.like((samples, groups))
    sizes = dict(N=samples, C=channels, HxW=size, group=groups)
    return sizes | dict(weight=parameter, bias=parameter, mean=statistic, rstd=statistic)


def _affine_instance_norm(x: _Input) -> Arguments:
    samples, channels, _ = x.as_planes()
    parameter, statistic = x.like((channels,)), x.statistic(samples * channels)
    return dict(weight=parameter, bias=parameter, weights=x.like((samples * channels,)), mean=statistic, rstd=statistic)


def _batch_norm(x: _Input) -> Arguments:
    """As instance norm calls it: on one sample whose channels are all the planes."""
    samples, channels, _ = x.as_planes()
    sample, vector = x.like((1, samples * channels, *x.shape[2:])), x.statistic(samples * channels)
    vectors = ["weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var"]
    samples_by_name = dict.fromkeys(["input", "grad_out", "grad_output"], sample)
    return dict.fromkeys(vectors, vector) | samples_by_name | dict(training=True, train=True)


def _fused_norm(x: _Input) -> Arguments:
    statistic = x.statistic(math.prod(x.shape[:-1]))
    return _row_norm(x) | dict(mean=statistic, rstd=statistic, dim=len(x.shape) - 1)


def _channels_last_norm(x: _Input) -> Arguments:
    samples, channels, _ = x.as_planes()
    groups, images = math.gcd(channels, 32), x.like((samples, *x.shape[2:], channels)).movedim(-1, 1)
    statistic = x.statistic(samples * groups)
    return _group_norm(x) | dict(x=images, grad=images, groups=groups, mean=statistic, rstd=statistic)


def _cross_entropy(x: _Input) -> Arguments:
    """The mean loss of a training step."""
    target = x.like(x.shape[:1] + x.shape[2:] if len(x.shape) > 1 else (), torch.int64)
    tensors = dict(target=target, weight=None, grad=x.like(()), total_weight=x.statistic())
    return tensors | dict(reduction=1, ignored=-100, smoothing=None, save=True)


_FAMILIES: dict[str, tuple[Shape, Callable[[_Input], Arguments]]] = {
    "native_layer_norm": (MATRIX, _row_norm),
    "_fused_rms_norm": (MATRIX, _row_norm),
    "norm_multiply_dropout": (MATRIX, _gated_norm),
    "native_group_norm": (IMAGES, _group_norm),
    "affine_instance_norm": (IMAGES, _affine_instance_norm),
    "native_batch_norm": (IMAGES, _batch_norm),
    "cudnn_batch_norm": (IMAGES, _batch_norm),
    "fused_norm": (MATRIX, _fused_norm),
    "channels_last_norm": (IMAGES, _channels_last_norm),
    "fused_activation": (MATRIX, lambda x: dict(form="linear")),
    "cross_entropy": ((4096, 32000), _cross_entropy),
    "copy_": (MATRIX, lambda x: dict(src=x.like(x.shape[::-1]).permute(*reversed(range(len(x.shape)))))),
    "div.Tensor_mode": (MATRIX, lambda x: dict(rounding_mode="floor")),
    "div_.Tensor_mode": (MATRIX, lambda x: dict(rounding_mode="floor")),
    "fill_.Tensor": (MATRIX, lambda x: dict(value=x.like(()))),
    "roll": (MATRIX, lambda x: dict(shifts=[x.shape[-1] // 2], dims=[-1])),
}
"""By overload, less any `_backward`: the default shape, and the arguments that the schema does not settle."""


def typical_call(op: Op, shape: Shape | None, dtype: torch.dtype) -> list[Any]:
    """Every argument, in schema order."""
    default_shape, exceptions = _FAMILIES.get(op.overload.removesuffix("_backward"), (MATRIX, lambda x: {}))
    x = _Input(shape or default_shape, dtype)
    given = exceptions(x)
    arguments = schema_of(overload_of(op.namespace, op.overload)).arguments
    return [given[argument.name] if argument.name in given else _from_schema(argument, x) for argument in arguments]


def _from_schema(argument: Any, x: _Input) -> Any:
    kind = str(argument.type)
    optional = kind.startswith("Optional[")
    kind = kind.removeprefix("Optional[").removesuffix("]") if optional else kind
    if argument.name == "dim" and kind in ("int", "List[int]"):
        return -1 if kind == "int" else [-1]
    if argument.has_default_value():
        return argument.default_value
    if kind == "Tensor":
        return x.like(dtype=torch.bool if argument.name in ("condition", "mask") else None)
    if kind == "List[Tensor]":
        return [x.like(), x.like()]
    if kind == "List[bool]" and argument.N:
        return [True] * argument.N
    if str(argument.real_type) == "ScalarType":
        return x.dtype
    if kind in _PLAIN or optional:
        return _PLAIN.get(kind)
    raise NoTypicalCall(f"no typical value is known for its argument {argument.name!r} of type {kind}")
