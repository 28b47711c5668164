"""Triton's language, or inert stand-ins where Triton is missing, so that ops can always be listed."""

from collections.abc import Callable
from typing import Any

tl: Any
libdevice: Any
jit: Any
IMPORT_ERROR: Exception | None = None

try:
    import triton.language as tl  # type: ignore[no-redef]
    from triton.language.extra import libdevice  # type: ignore[no-redef]
    from triton.runtime import JITFunction

    # Not triton.jit, which returns another type under TRITON_INTERPRET=1, and takes a lock to hash a kernel.
    jit = type("Kernel", (JITFunction,), {"__hash__": object.__hash__})
except Exception as error:
    IMPORT_ERROR = error
    tl, libdevice, jit = None, None, staticmethod


def compiled_with(**options: Any) -> Callable[[Any], Any]:
    """Give a kernel options for Triton's compiler. A back end ignores those that it does not know."""

    def attach(kernel: Any) -> Any:
        kernel.compiler_options = options
        return kernel

    return attach
