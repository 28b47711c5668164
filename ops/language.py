"""Triton's language, or inert stand-ins where Triton is missing, so that ops can always be listed."""

from typing import Any

tl: Any
jit: Any
IMPORT_ERROR: Exception | None = None

try:
    import triton.language as tl  # type: ignore[no-redef]

    # Not triton.jit, which returns another type under TRITON_INTERPRET=1.
    from triton.runtime import JITFunction as jit  # type: ignore[no-redef]
except Exception as error:
    IMPORT_ERROR = error
    tl, jit = None, staticmethod
