"""Sending the ordinary eager calls of a composite op to its shortcut, and all others to PyTorch's decomposition."""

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
    function: Callable[..., torch.Tensor | None]
    """Takes the composite's arguments, and is differentiable. Returns None unless the call is valid and gains."""

    def install(self, library: torch.library.Library, backend: Backend) -> None:
        decompose, is_plain = overload_of("aten", self.composite).decompose, plain_call_test(backend.dispatch_key)

        @hide_from_dynamo
        def route(keys: Any, *args: Any) -> Any:
            block = current()
            with without_torch_function():
                wanted = block.backend is backend and self.overload in block.overloads and is_plain(keys)
                result = self.function(*args) if wanted else None
                return decompose(*args) if result is None else result

        # Inference mode skips autograd's key. The backend's alone would lose the gradients, so it comes second.
        for key in (f"Autograd{backend.dispatch_key}", backend.dispatch_key):
            library.impl(self.composite, route, key, with_keyset=True)


SHORTCUTS: list[Shortcut] = []
"""Each op of our own that has one adds it."""
