"""How an op of our own is differentiated, as data that the autograd nodes of both launchers follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._compat.torch_api import needs_decomposed_backward


@dataclass(eq=False)
class Gradient:
    save: Callable[[Sequence[bool], Sequence[Any], Sequence[Tensor]], tuple[Any, ...]]
    """From which inputs need a gradient, the inputs and the results, to the arguments of `backward` after the first.

    The C++ launcher remembers the answer, so it may depend only on metadata.
    """
    decomposed: Callable[..., Sequence[Tensor | None]]
    """The backward pass in ATen's ops. Takes each differentiable result's gradient, what was saved, and what was kept.

    Returns the gradients of the leading inputs, and may give anything for one that needs none.
    """
    backward: Any = None
    """An overload that does the same from the first result's gradient, for a plain pass."""
    differentiable: int = 1
    """How many of the results, from the first. With several, a gradient may be None."""
    kept: tuple[int, ...] = ()
    """The positions of inputs that only `decomposed` needs. They may change in place before the backward pass."""
    cpp_calls: list[Callable[[tuple[Any, ...]], Tensor]] = field(default_factory=list)
    """For each device on which the C++ launcher has its node installed, a quick way to the op's first result."""

    def differentiate(
        self, grads: Sequence[Tensor | None], saved: Sequence[Any], kept: Sequence[Any]
    ) -> Sequence[Tensor | None]:
        first, *others = grads
        if all([other is None for other in others]):
            if first is None:
                return ()
            if self.backward and not needs_decomposed_backward(first):
                found = self.backward(first, *saved)
                return found if isinstance(found, tuple) else (found,)
        return self.decomposed(*grads, *saved, *kept)


GRADIENTS: dict[str, Gradient] = {}
"""By overload."""
