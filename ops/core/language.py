"""Triton's language, or inert stubs without Triton or the source files, so that ops can always be listed."""

import inspect
from collections.abc import Callable
from typing import Any

tl: Any
libdevice: Any
jit: Any
IMPORT_ERROR: Exception | None = None


class MissingSource(Exception):
    """Triton compiles and interprets a kernel from its text, which bytecode lacks."""


def _require_source() -> None:
    try:
        inspect.getsource(_require_source)
    except OSError:
        raise MissingSource("the package has no .py source files, which Triton needs to build kernels") from None


try:
    import triton.language as tl  # type: ignore[no-redef]
    from triton.language.extra import libdevice  # type: ignore[no-redef]
    from triton.runtime import JITFunction

    _require_source()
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
