"""What each argument of a call adds to the key of its plan."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._compat.torch_api import has_storage, schema_of
from .._runtime.signature import Role, Signature, has_memory
from ..ops.core.exact import exact
from ..ops.core.plan import VECTOR_BYTES

_NOT_TENSORS = frozenset([type(None), bool, int, float, complex])
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_ANY_OFFSET = 2**40
"""An address above this is no bare offset, which saves asking."""


def key_readers(signature: Signature) -> list[Callable[[Any], Hashable]]:
    flags = signature.view_flags

    def tensor(value: torch.Tensor) -> Hashable:
        if type(value) in _NOT_TENSORS:
            return type(value)
        address = value.data_ptr()
        aligned = address % VECTOR_BYTES == 0 if address > _ANY_OFFSET or has_memory(value) else None
        return value.dtype, value.shape, value.stride(), value.get_device(), aligned, flags and flags(value)

    def tensors(values: list[torch.Tensor]) -> Hashable:
        return tuple(map(tensor, values))

    readers: dict[Role, Callable[[Any], Hashable]] = {Role.TENSOR: tensor, Role.LIST: tensors, Role.SCALAR: type}
    types = [str(argument.type) for argument in schema_of(signature.overload).arguments]
    return [
        readers.get(role, exact if "float" in kind or "number" in kind else _constant)
        for role, kind in zip(signature.roles, types, strict=True)
    ]


def graph_key(inputs: list[Any]) -> Hashable | None:
    """None unless each is a number or a plain tensor."""
    key: list[Hashable] = [torch.get_default_dtype()]
    for value in inputs:
        if type(value) in _NOT_TENSORS:
            key.append(exact(value))
        elif type(value) in _PLAIN_TENSORS and has_storage(value):
            aligned = value.data_ptr() % VECTOR_BYTES == 0 if has_memory(value) else None
            key.append((value.dtype, value.shape, value.stride(), value.get_device(), aligned, value.is_neg()))
        else:
            return None
    return tuple(key)


def _constant(value: Any) -> Hashable:
    return tuple(value) if type(value) is list else value
