"""Defining an op of our own for the launchers to serve."""

from collections.abc import Callable
from typing import Any

import torch

from .._compat.torch_api import hide_from_dynamo, overload_of

NAMESPACE = "xpu_extension"

_library = torch.library.Library(NAMESPACE, "DEF")


def define(schema: str, composed: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`composed` is the op in ATen ops. It has the role that PyTorch's own kernel has for an ATen op."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = overload_of(NAMESPACE, name)
    _library.impl(name, hide_from_dynamo(composed), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    return op


def register_autograd(op: Any, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
