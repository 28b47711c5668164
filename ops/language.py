"""Triton's language, or inert stand-ins where Triton is missing, so that ops can always be listed."""

from typing import Any

tl: Any
jit: Any
IMPORT_ERROR: Exception | None = None

try:
    import triton.language as tl  # type: ignore[no-redef]
    from triton.runtime import JITFunction

    # Not triton.jit, which returns another type under TRITON_INTERPRET=1, and takes a lock to hash a kernel.
    jit = type("Kernel", (JITFunction,), {"__hash__": object.__hash__})
except Exception as error:
    IMPORT_ERROR = error
    tl, jit = None, staticmethod
