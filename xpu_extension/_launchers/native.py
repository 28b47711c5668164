"""Calling PyTorch's own kernel from inside an override."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._compat.torch_api import key_set_of, takes_numbers_as_tensors, without_torch_function
from .._runtime.signature import Role, Signature


class _ThreadState(threading.local):
    falling_back = False
    """The ops that a native kernel calls during a fallback stay native, and are not counted."""
    reentry: "NativeKernel | None" = None


state = _ThreadState()


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """For code that an override runs: the ops that it calls stay native, as in a fallback."""
    state.falling_back = True
    try:
        yield
    finally:
        state.falling_back = False


class NativeKernel:
    """The kernel that an op had before it was overridden."""

    def __init__(self, signature: Signature, dispatch_key: str) -> None:
        self._overload = signature.overload
        self.kernel = torch.library.get_kernel(signature.overload, dispatch_key)
        self._keys = key_set_of(dispatch_key)
        self._takes_numbers = takes_numbers_as_tensors(signature.overload)
        self._tensor_positions = [position for position, role in enumerate(signature.roles) if role is Role.TENSOR]

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if state.reentry is self:
            state.reentry = None
        elif self._has_wrapped_number(args):
            if not self._takes_numbers:
                return self.kernel.call_boxed(self._keys, *self._with_tensors(args), **kwargs)
            # `x + 2` arrives with a bare 2. A tensor in its place would promote differently, and call_boxed takes
            # the number only while a call of the op from Python is under way. So make one, and pass it straight on.
            state.reentry = self
            try:
                with without_torch_function():
                    return self._overload(*args, **kwargs)
            finally:
                state.reentry = None
        return self.kernel.call_boxed(self._keys, *args, **kwargs)

    def fall_back(self, args: Sequence[Any], kwargs: dict[str, Any], on_copies: bool = False) -> Any:
        outer, state.falling_back = state.falling_back, True
        try:
            if on_copies:
                args, kwargs = _cloned(list(args)), {name: _cloned(value) for name, value in kwargs.items()}
            return self(args, kwargs)
        finally:
            state.falling_back = outer

    def _has_wrapped_number(self, args: Sequence[Any]) -> bool:
        for position in self._tensor_positions:
            if position < len(args) and isinstance(args[position], int | float | complex):
                return True
        return False

    def _with_tensors(self, args: Sequence[Any]) -> list[Any]:
        """`x & 2` brings a bare 2 too, but its op takes none from Python. The common dtype promotes no further."""
        values = list(args)
        outer, state.falling_back = state.falling_back, True
        try:
            with without_torch_function():
                common = torch.result_type(*[args[position] for position in self._tensor_positions[:2]])
                for position in self._tensor_positions:
                    if isinstance(number := args[position], int | float | complex):
                        widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
                        values[position] = torch.tensor(number, dtype=widest, device="cpu").to(common)
        finally:
            state.falling_back = outer
        return values


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cloned(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value
