"""Compiling an op's backward kernels while the forward pass goes on.

A helper repeats the call on meta tensors and runs autograd's own formula for it, with our planners in place of kernels.
It has to guess that the gradient lies as the result does. A wrong guess costs only a kernel that nothing uses.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base.threads import in_helper
from .._compat import triton_jobs
from .._compat.torch_api import call_composite, call_node, dispatching_to, schema_of
from .._compat.triton_compiler import beside_others
from .._runtime.backend import describe_device
from .._runtime.signature import Signature, tensors_in
from ..ops import OPS
from ..ops.core.plan import Decline, Device, Tensor
from ..ops.core.registry import Op
from ..ops.core.variant import Variant, split

aten = torch.ops.aten
_META = torch.device("meta")
_ALLOCATORS = aten.empty, aten.empty_strided, aten.new_empty, aten.new_empty_strided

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


def backward_variants(signature: Signature, values: Sequence[Any], device: Device) -> list[Variant]:
    """As far as they can be told. `values` are meta tensors and constants."""
    (first, *args), kwargs = signature.spread(values)
    planning = _Planning(device)
    with contextlib.suppress(Exception), dispatching_to(planning):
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


def compile_backward(
    signature: Signature, values: Sequence[Any], variants: Sequence[Variant], place: torch.device, target: Any
) -> None:
    """Once for each op, kernels of the forward call, and set of inputs that need a gradient. Returns at once."""
    needed = tuple([tensor.requires_grad for tensor in tensors_in(values)])
    if any(needed) and (key := (signature.overload, needed, *variants)) not in _seen:
        _seen.add(key)
        in_helper(_compile, signature, [_without_tensors(value, place) for value in values], place, target)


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


def _compile(signature: Signature, values: list[Any], place: torch.device, target: Any) -> None:
    with beside_others():
        variants = backward_variants(signature, _on_meta(values), describe_device(place))
    triton_jobs.start(triton_jobs.jobs_for(variants, target), background=True)
