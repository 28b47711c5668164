"""Sending the ordinary eager calls of a composite op to an op of ours, and all others to PyTorch's decomposition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat.torch_api import hide_from_dynamo, overload_of, plain_call_test, without_torch_function
from .._runtime.backend import Backend
from .._runtime.blocks import current


class Shortcut(NamedTuple):
    composite: str
    overload: str
    """Our op that it calls. A block that does not serve that op does not take the shortcut."""
    eager: Callable[..., torch.Tensor]
    """Calls that op, for its first result."""
    arguments: Callable[..., tuple[Any, ...] | None]
    """From the composite's arguments to our op's. None unless the call is valid and gains.

    The C++ launcher remembers the answer, so it may depend only on metadata, grad mode and autocast.
    """
    is_valid_on_cpu: Callable[..., bool] | None = None
    """From our op's arguments, for the values that a GPU's kernel asserts and PyTorch's CPU kernel raises for."""

    def __call__(self, *args: Any) -> torch.Tensor | None:
        arguments = self.arguments(*args)
        if arguments is None or (args[0].is_cpu and self.is_valid_on_cpu and not self.is_valid_on_cpu(*arguments)):
            return None
        return self.eager(*arguments)

    def install(self, library: torch.library.Library, backend: Backend) -> None:
        """For the Python launcher. This mirrors `ShortcutKernel` in csrc/shortcut.h."""
        decompose, is_plain = overload_of("aten", self.composite).decompose, plain_call_test(backend.dispatch_key)

        @hide_from_dynamo
        def route(keys: Any, *args: Any) -> Any:
            block = current()
            with without_torch_function():
                wanted = block.backend is backend and self.overload in block.overloads and is_plain(keys)
                result = self(*args) if wanted else None
                return decompose(*args) if result is None else result

        # Inference mode skips autograd's key. The backend's alone would lose the gradients, so it comes second.
        for key in (f"Autograd{backend.dispatch_key}", backend.dispatch_key):
            library.impl(self.composite, route, key, with_keyset=True)


SHORTCUTS: list[Shortcut] = []
"""Each op of our own that has one adds it."""
