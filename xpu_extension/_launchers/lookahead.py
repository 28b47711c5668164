"""Compiling an op's backward kernels while the forward pass goes on.

A helper repeats the call on meta tensors and runs autograd's own formula for it, with our planners in place of kernels.
It has to guess that the gradient lies as the result does. A wrong guess costs only a kernel that nothing uses.

A few ops run forward on PyTorch's kernels and backward on ours. Those are found among the nodes behind a call's inputs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base.threads import in_helper
from .._compat import triton_jobs
from .._compat.torch_api import (
    call_composite,
    call_node,
    dispatching_to,
    embedding_options,
    gradient_taken_by,
    node_of_base,
    schema_of,
)
from .._compat.triton_compiler import beside_others
from .._runtime.backend import describe_device
from .._runtime.signature import Signature, tensors_in
from ..ops import OPS
from ..ops.core.plan import Decline, Device, Tensor, contiguous_strides
from ..ops.core.registry import Op
from ..ops.core.variant import Variant, split

aten = torch.ops.aten

Formula = Callable[[torch.Tensor], object]
"""Makes the calls of a backward pass, given its gradient."""

_META = torch.device("meta")
_ALLOCATORS = aten.empty, aten.empty_strided, aten.new_empty, aten.new_empty_strided

MOST_NODES = 16
"""That are looked at behind one call."""

_seen: set[Hashable] = set()
_signature_of = functools.cache(Signature)


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    requires_grad: bool


def _empty(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], grad: bool = False) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META, requires_grad=grad)


class _Planning:
    """Any op that it does not know ends the guess, since PyTorch's meta kernels can take seconds to import."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.variants: list[Variant] = []
        self.last: Op | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.is_view or func.overloadpacket in _ALLOCATORS:
            return func(*args, **kwargs or {})
        if op := OPS.get(func.name().partition("::")[2]):
            return self._planned(op, args, kwargs or {})
        with dispatching_to(self):
            return call_composite(func, args, kwargs or {})

    def _planned(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.registered_by:
            raise Decline("a user's planner expects real calls only")
        signature, self.last = _signature_of(op), op
        values = signature.complete(args, kwargs)
        plan, inputs = signature.plan(values, self.device, _META), signature.inputs(values)
        self.variants += [split(launch)[0] for launch in plan.launches]

        def result(one: Tensor) -> torch.Tensor:
            return inputs[one.slot].value if one.slot < plan.inputs else _empty(one.dtype, one.shape, one.strides)

        results = tree_map_only(Tensor, result, plan.results)
        return results[0] if len(results) == 1 else results or None


@contextlib.contextmanager
def _guessing(device: Device) -> Iterator[_Planning]:
    """An error ends the guess, which keeps the kernels that were planned until then."""
    with contextlib.suppress(Exception), dispatching_to(planning := _Planning(device)):
        yield planning


def backward_variants(signature: Signature, values: Sequence[Any], device: Device) -> list[Variant]:
    """As far as they can be told. `values` are meta tensors and constants."""
    (first, *args), kwargs = signature.spread(values)
    with _guessing(device) as planning:
        first = first.clone() if schema_of(signature.overload).is_mutable else first  # a leaf cannot be written
        result = tree_leaves(signature.callable_with(values)(first, *args, **kwargs))[0]
        if planning.last is signature.op:  # autograd takes some ops apart on the meta device
            planning.variants.clear()
            with contextlib.suppress(Exception), torch.no_grad():
                _run_backward(result.grad_fn, _empty(result.dtype, result.shape, result.stride()))
            return planning.variants
    return []


def _run_backward(node: Any, grad: torch.Tensor) -> None:
    found = call_node(node, grad)
    for gradient, (source, _) in zip(found if isinstance(found, tuple) else [found], node.next_functions, strict=False):
        # What autograd's engine adds for an input that was broadcast or promoted.
        if gradient is not None and (leaf := getattr(source, "variable", None)) is not None:
            gradient.sum_to_size(leaf.shape).to(leaf.dtype)


def _embedding_backward(rows: int, padding: int, scales: bool, grad: torch.Tensor) -> None:
    aten.embedding_dense_backward(grad, grad.new_empty(grad.shape[:-1], dtype=torch.int64), rows, padding, scales)


def _dropout_backward(grad: torch.Tensor) -> None:
    aten.native_dropout_backward(grad, grad.new_empty(grad.shape, dtype=torch.bool), 2.0)


def _formula_of(node: Any) -> Formula | None:
    """The node itself cannot be called, since it holds real tensors."""
    match node.name():
        case "EmbeddingBackward0":
            return functools.partial(_embedding_backward, *embedding_options(node))
        case "NativeDropoutBackward0":
            return _dropout_backward
        case "AddmmBackward0" if node.next_functions[0][0]:
            return lambda grad: grad.sum(0, keepdim=True)
    return None


def _formulas_behind(values: Sequence[Any], place: torch.device) -> Iterator[tuple[Formula, _Layout]]:
    nodes = [node for tensor in tensors_in(values) if tensor.device == place and (node := node_of_base(tensor))]
    for node in itertools.islice(nodes, MOST_NODES):
        nodes += [source for source, _ in node.next_functions if source]
        if formula := _formula_of(node):
            dtype, shape = gradient_taken_by(node)
            yield formula, _Layout(dtype, shape, contiguous_strides(shape), False)


def _variants_of(formula: Formula, grad: _Layout, device: Device) -> list[Variant]:
    with _guessing(device) as planning:
        formula(_empty(*grad))
    return planning.variants


def compile_backward(
    signature: Signature, values: Sequence[Any], variants: Sequence[Variant], place: torch.device, target: Any
) -> None:
    """Once for each op, kernels of the forward call, and set of inputs that need a gradient. Returns at once."""
    needed = tuple([tensor.requires_grad for tensor in tensors_in(values)])
    if any(needed) and (key := (signature.overload, needed, *variants)) not in _seen:
        _seen.add(key)
        layouts = [_without_tensors(value, place) for value in values]
        with contextlib.suppress(RuntimeError):  # a node of a nested tensor has no shape
            in_helper(_compile, signature, layouts, list(_formulas_behind(values, place)), place, target)


def _without_tensors(value: Any, place: torch.device) -> Any:
    if isinstance(value, list):
        return [_without_tensors(item, place) for item in value]
    if not isinstance(value, torch.Tensor) or value.device != place:
        return value
    return _Layout(value.dtype, value.shape, value.stride(), value.requires_grad)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_on_meta, value))
    return _empty(*value) if type(value) is _Layout else value


def _compile(
    signature: Signature, values: list[Any], behind: list[tuple[Formula, _Layout]], place: torch.device, target: Any
) -> None:
    with beside_others():
        variants = backward_variants(signature, _on_meta(values), device := describe_device(place))
        variants += [variant for pair in behind for variant in _variants_of(*pair, device)]
    triton_jobs.start(triton_jobs.jobs_for(variants, target), background=True)
