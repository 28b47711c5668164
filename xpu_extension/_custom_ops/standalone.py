"""Defining an op that users call by name. On a GPU it runs its kernels with or without a block."""

from collections.abc import Callable
from typing import Any

from .._base.errors import warn_once
from .._dispatch import registration
from .._runtime.backend import Unavailable, choose_backend
from . import define as _custom_op


def define(schema: str, composed: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def default_kernel(*args: Any) -> Any:
        # The first call on a GPU installs the launcher for that device, and goes round again to reach it.
        return op(*args) if not args[0].is_cpu and _install(args[0].device.type) else composed(*args)

    op = _custom_op.define(schema, default_kernel, fake)
    return op


def _install(device_type: str) -> bool:
    """Whether the launcher was missing, and is there now."""
    try:
        backend = choose_backend(device_type)
    except Unavailable as cause:
        warn_once(cause.consequence)
        return False
    if registration.serves_standalone_ops(backend):
        return False
    registration.serve_standalone_ops(backend)
    return True
