"""Defining an op that the launchers serve."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _registration
from .._backend import Unavailable, choose_backend
from .._private.torch_api import hide_from_dynamo, overload_of
from .._problems import warn_once

NAMESPACE = "xpu_extension"

_library = torch.library.Library(NAMESPACE, "DEF")


def define(schema: str, composed: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`composed` is the op in ATen ops. It has the role that PyTorch's own kernel has for an ATen op."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = overload_of(NAMESPACE, name)

    @hide_from_dynamo
    def default_kernel(*args: Any) -> Any:
        # The first call on a GPU installs the launcher for that device, and goes round again to reach it.
        return op(*args) if not args[0].is_cpu and _install(args[0].device.type) else composed(*args)

    _library.impl(name, default_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    return op


def register_autograd(op: Any, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)


def _install(device_type: str) -> bool:
    """Whether the launcher was missing, and is there now."""
    try:
        backend = choose_backend(device_type)
    except Unavailable as cause:
        warn_once(cause.consequence)
        return False
    if _registration.serves_custom_ops(backend):
        return False
    _registration.serve_custom_ops(backend)
    return True
