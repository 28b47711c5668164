"""Defining an op that users call by name. On a GPU it runs its kernels with or without a block."""

from collections.abc import Callable
from typing import Any

from .. import _custom_op, _registration
from .._backend import Unavailable, choose_backend
from .._problems import warn_once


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
    if _registration.serves_standalone_ops(backend):
        return False
    _registration.serve_standalone_ops(backend)
    return True
