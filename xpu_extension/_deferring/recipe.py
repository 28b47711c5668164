"""What deferred logits are made from. A recipe never changes, and holds neither the logits nor their factors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Factors(NamedTuple):
    """Copies of the layer's input and parameters, in the dtype of their product. Gradients flow through them."""

    x: Tensor
    matrix: Tensor
    bias: Tensor | None


class Form(NamedTuple):
    """With z the layer's result, an element is `inner * z`, or `outer * tanh(inner * z)`."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> Form:
        return Form(self.inner * factor) if self.outer is None else Form(self.inner, self.outer * factor)

    @property
    def scale(self) -> float:
        """As `linear_cross_entropy` has it, with `outer` for its cap."""
        return self.inner * (self.outer or 1)


class Recipe(NamedTuple):
    """A dense tensor of whole rows of logits: the layer's result, or a `step` on a view of another such tensor."""

    blank: Tensor
    """On the meta device, for its dtype and layout."""
    classes: int
    form: Form = Form()
    parent: View | None = None
    step: Callable[[Tensor], Tensor] | None = None
    offset: Tensor | None = None
    """A constant that a step has added to z, with one value for each class."""

    def evaluate(self, factors: Factors) -> Tensor:
        return self.step(self.parent.evaluate(factors)) if self.parent and self.step else F.linear(*factors)

    def inputs(self, x: Tensor) -> Tensor:
        """The layer's input for each row, in the order of the rows in memory."""
        if self.parent is None:
            return x
        dims = [dim for dim in range(self.blank.dim()) if dim != self.parent.class_dim()]
        order = sorted(range(len(dims)), key=lambda index: -self.blank.stride(dims[index]))
        return self.parent.inputs(x).permute(*order, len(dims)).contiguous()


class View(NamedTuple):
    recipe: Recipe
    blank: Tensor
    """A view of the recipe's."""

    def evaluate(self, factors: Factors) -> Tensor:
        return self.recipe.evaluate(factors).as_strided(*layout_of(self.blank))

    def class_dim(self) -> int | None:
        """None unless it consists of whole rows."""
        (shape, strides, offset), classes = layout_of(self.blank), self.recipe.classes
        within = [dim for dim, size in enumerate(shape) if size != 1 and strides[dim] % classes]
        is_whole = len(within) == 1 and (shape[within[0]], strides[within[0]]) == (classes, 1)
        return within[0] if is_whole and offset % classes == 0 and 0 not in shape else None

    def inputs(self, x: Tensor) -> Tensor:
        """The layer's input for each of its rows, with the features last."""
        (shape, strides, offset), classes, width = layout_of(self.blank), self.recipe.classes, x.shape[-1]
        dense, dims = self.recipe.inputs(x), [dim for dim in range(len(shape)) if dim != self.class_dim()]
        sizes = [*[shape[dim] for dim in dims], width]
        if self.blank.is_contiguous() and math.prod(sizes) == dense.numel():
            return dense.view(sizes)
        steps = [*[strides[dim] // classes * width for dim in dims], 1]
        return dense.as_strided(sizes, steps, int(dense.storage_offset()) + offset // classes * width)


def layout_of(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


_VIEWS = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.slice, aten.select, aten.transpose, aten.t}
_VIEWS |= {aten.permute, aten.squeeze, aten.unsqueeze, aten.detach, aten.alias}


def viewed(view: View, op: Any, arguments: tuple[Any, ...]) -> View | None:
    """The result of an ATen op, if that is a view of whole rows."""
    if op.overloadpacket not in _VIEWS or op is aten.view.dtype:
        return None
    result = View(view.recipe, op(view.blank, *arguments))
    return None if result.class_dim() is None else result


def _is_scale(value: object) -> bool:
    """Within a range where folding several into one neither overflows nor vanishes."""
    return type(value) in (int, float) and 2**-16 <= abs(value) <= 2**16  # type: ignore[arg-type]


def mapped(view: View, op: Any, arguments: tuple[Any, ...], options: dict[str, Any], factors: Factors) -> View | None:
    """The result of an ATen op, if that is a copy, a widening cast, a scale, a first tanh or a constant bias."""
    recipe, x = view.recipe, factors.x
    form, offset, dtype = recipe.form, recipe.offset, options.get("dtype") or view.blank.dtype
    if op in (aten.clone.default, aten._to_copy.default):
        is_moved = options.get("device", x.device) != x.device or options.get("layout", x.layout) != x.layout
        if is_moved or options.get("pin_memory") or dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            return None
    elif op in (aten.mul.Tensor, aten.div.Tensor) and _is_scale(arguments[0]):
        form = form.times(arguments[0] if op is aten.mul.Tensor else 1 / arguments[0])
    elif op is aten.tanh.default and form.outer is None:
        form = Form(form.inner, 1.0)
    elif op is aten.add.Tensor and not options and _is_bias(view, arguments[0], x):
        arguments = (arguments[0].clone(),)
        offset, dtype = arguments[0].flatten(), torch.promote_types(dtype, arguments[0].dtype)
    else:
        return None
    blank = aten._to_copy(view.blank, dtype=dtype, memory_format=options.get("memory_format"))
    result = View(Recipe(blank, recipe.classes, form, view, lambda z: op(z, *arguments, **options), offset), blank)
    return result if result.class_dim() == view.class_dim() and _is_scale(form.scale) else None


def _is_bias(view: View, other: Any, x: Tensor) -> bool:
    recipe, rank = view.recipe, view.blank.dim()
    if type(other) is not Tensor or other.requires_grad or other.device != x.device or other.layout != x.layout:
        return False
    is_first = recipe.form == Form() and recipe.offset is None and view.class_dim() == rank - 1
    is_vector = other.dim() <= rank and other.shape[-1:] == (other.numel(),) == (recipe.classes,)
    return is_first and is_vector and other.dtype in (x.dtype, torch.promote_types(x.dtype, torch.float32))
