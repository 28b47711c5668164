"""How trouble reaches the user."""

import warnings
from collections.abc import Hashable

_warned: dict[Hashable, object] = {}


class StrictError(RuntimeError):
    """With `strict=True`, a valid call could not run on a Triton kernel. Its inputs are unchanged."""

    __module__ = "xpu_extension"


def warn_once(message: str, cause: Hashable = None) -> None:
    """Warn once in a process for each `cause`, which by default is the message."""
    ticket = object()
    if _warned.setdefault(cause or message, ticket) is ticket:
        warnings.warn(f"xpu_extension: {message}", RuntimeWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """The error with the one that began it, since Triton wraps a compiler error once for each call level."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    return f"{type(root).__name__}: {root}"


def is_transient(error: BaseException | None) -> bool:
    """Whether trying again may succeed, as after a full disk."""
    return error is not None and (isinstance(error, OSError | MemoryError) or is_transient(error.__cause__))
