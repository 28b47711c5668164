"""The tensor that stands for logits.

To autograd it is an ordinary tensor, and the graph behind it is eager's. Only its values are put off: an op that its
recipe can describe gives another such tensor, and any other op forces it, which gives it memory with the right values.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._compat.torch_api import as_written, hide_from_dynamo
from .._compat.torch_subclasses import (
    before_data_is_set,
    is_fsdp_hook,
    without_dispatch,
    without_subclass_functions,
    wrapper_like,
)
from .loss import cross_entropy
from .recipe import Recipe, View, layout_of, mapped, viewed
from .source import Source

aten = torch.ops.aten

_COMPOSITES = {aten.to, aten.type_as, aten.reshape, aten.flatten, aten.contiguous, aten.narrow}
"""Inference mode leaves them whole."""
_WATCHERS = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad}
_NEEDING_MEMORY = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_", "is_shared"),
    *("numpy", "tolist", "apply_", "map_", "__array__", "__dlpack__", "__reduce_ex__", "__repr__"),
}
"""The methods that go round the dispatcher, or refuse a subclass."""


@dataclass(eq=False)
class _Memory:
    """What a tensor shares with its views."""

    recipe: Recipe
    storage: torch.UntypedStorage | None = None


class DeferredLogits(Tensor):
    _source: Source
    _memory: _Memory
    _view: View | None
    """None once this tensor has its memory."""

    @staticmethod
    def of(source: Source, view: View, memory: _Memory | None = None) -> DeferredLogits:
        before_data_is_set(_force_as_data)
        logits = wrapper_like(DeferredLogits, view.blank, source.factors.x.device)
        source.watch.tensors.append(weakref.ref(logits))
        logits._source, logits._view, logits._memory = source, view, memory or _Memory(view.recipe)
        return logits

    def _pending(self) -> View | None:
        """Once a view has been forced, the values may have been changed through that."""
        return self._view if self._memory.storage is None else None

    def _force(self, reason: str) -> None:
        if self._view is None:
            return
        memory, source = self._memory, self._source
        with as_written(source.factors.x.device.type):
            if memory.storage is None:
                memory.storage = memory.recipe.evaluate(source.factors).untyped_storage()
                source.tally.count(f"forced by {reason}")
            shape, strides, offset = layout_of(self._view.blank)
            with without_dispatch():
                self.set_(memory.storage, offset, shape, strides)
        self._view = None

    def _plain(self, reason: str) -> Tensor:
        """A view of its values, with its gradient."""
        self._force(reason)
        return self.view_as(self)

    def _put_off(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (view := self._pending()) is None:
            return NotImplemented
        if op.overloadpacket in _COMPOSITES:
            return op.decompose(self, *arguments, **options)
        if (result := viewed(view, op, arguments)) is not None:
            differs = self.is_inference() != torch.is_inference_mode_enabled()
            with torch.inference_mode(self.is_inference()) if differs else contextlib.nullcontext():
                return self.of(self._source, result, self._memory)
        result = mapped(view, op, arguments, options, self._source.factors)
        return NotImplemented if result is None else self.of(self._source, result)

    def _cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        view = self._pending()
        loss = "cross_entropy" if view is None else cross_entropy(self, self._source, view, target, **options)
        return F.cross_entropy(self._plain(loss), target, **options) if isinstance(loss, str) else loss

    @hide_from_dynamo
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain("deepcopy"), memo)

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._plain("__cuda_array_interface__").__cuda_array_interface__

    @classmethod
    @hide_from_dynamo
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not all([issubclass(cls, other) or issubclass(other, cls) for other in types]):
            return NotImplemented  # the other subclass goes first
        with without_subclass_functions():
            if func is F.cross_entropy and isinstance(args[0], cls):
                return args[0]._cross_entropy(*args[1:], **kwargs)
            if name in _NEEDING_MEMORY and isinstance(args[0], cls):
                return func(args[0]._plain(name), *args[1:], **kwargs)
            if func in _WATCHERS and not (func is Tensor.register_hook and is_fsdp_hook(args[1])):
                for leaf in tree_leaves(args):
                    if isinstance(leaf, cls):
                        leaf._source.watch.factors = leaf._source.factors
            return func(*args, **kwargs)

    @classmethod
    @hide_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def unwrapped(logits: DeferredLogits) -> Tensor:
            logits._force(op.overloadpacket.__name__)
            with without_dispatch():
                return aten.alias.default(logits)

        with without_subclass_functions():
            first = args[0] if args else None
            if isinstance(first, cls) and (result := first._put_off(op, args[1:], kwargs)) is not NotImplemented:
                return result
            plain_args, plain_kwargs = tree_map_only(cls, unwrapped, (args, kwargs))
            if torch.Tag.inplace_view not in op.tags:
                return op(*plain_args, **plain_kwargs)
            with without_dispatch():  # it changes this tensor's own layout
                return op(*args, **kwargs)


def _force_as_data(tensor: Tensor) -> None:
    if isinstance(tensor, DeferredLogits):
        tensor._force("an assignment to data")
