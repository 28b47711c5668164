"""The one way to define an op of our own, for the launchers to serve."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import warn_once
from .._compat.torch_api import (
    any_requires_grad,
    below_autograd,
    hide_from_dynamo,
    kernel_caller,
    overload_of,
    plain_apply,
    schema_of,
)
from .._dispatch import registration
from .._launchers.gradients import GRADIENTS, Gradient
from .._runtime.backend import Unavailable, choose_backend

NAMESPACE = "xpu_extension"

_library = torch.library.Library(NAMESPACE, "DEF")


class CustomOp(NamedTuple):
    overload: Any
    """Right under any tracer, transform or tensor subclass."""
    eager: Callable[..., Any]
    """For plain eager calls. An op with a gradient returns just its first result."""


def define(
    schema: str,
    decomposition: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    gradient: Gradient | None = None,
    *,
    standalone: bool = False,
) -> CustomOp:
    """Define the op `xpu_extension::<name>`.

    Args:
        schema: As for `torch.library.define`.
        decomposition: The op in ATen ops. It has the role that PyTorch's own kernel has for an ATen op.
        fake: Gives the results' metadata, if the decomposition is too slow for that.
        gradient: How it is differentiated, if it is.
        standalone: Users call it by name, so on a GPU it runs its kernels with or without a block.
    """

    def first_call(*args: Any) -> Any:
        """On a GPU it installs the launcher for that device, and goes round again to reach it."""
        return op(*args) if not args[0].is_cpu and _install(args[0].device.type) else decomposition(*args)

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = overload_of(NAMESPACE, name)
    _library.impl(name, hide_from_dynamo(first_call if standalone else decomposition), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake or decomposition, lib=_library)
    return CustomOp(op, _with_autograd(op, name, gradient) if gradient else op)


def _with_autograd(op: Any, name: str, gradient: Gradient) -> Callable[..., Tensor]:
    """Registers the gradient, and returns a function that gets the same for plain eager calls in less host time.

    That goes through the C++ launcher's node, or without one through a plain `autograd.Function`.
    """
    call, has_several, differentiable = kernel_caller(op), len(schema_of(op).returns) > 1, gradient.differentiable

    def save(ctx: Any, inputs: tuple[Any, ...], results: Any) -> None:
        values = gradient.save(ctx.needs_input_grad, inputs, results if has_several else (results,))
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])
        ctx.constants = [None if isinstance(value, Tensor) else value for value in values]
        ctx.kept = [inputs[position] for position in gradient.kept]
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        saved = [constant if tensor is None else tensor for tensor, constant in pairs]
        found = gradient.differentiate(grads[:differentiable], saved, ctx.kept)
        return tuple([one if needed else None for one, needed in itertools.zip_longest(found, ctx.needs_input_grad)])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(*(output[differentiable:] if has_several else ()))
        save(ctx, inputs, output)

    def forward(ctx: Any, *inputs: Any) -> Any:
        with below_autograd(), torch.enable_grad():  # by which a planner knows that a backward pass follows
            results = call(*inputs)
        save(ctx, inputs, results)
        return results[:differentiable] if has_several else (results,)

    def eager(*inputs: Any) -> Tensor:
        for cpp_call in gradient.cpp_calls:
            return cpp_call(inputs)
        if torch.is_grad_enabled() and any_requires_grad(*inputs):
            return apply(*inputs)[0]
        with below_autograd():
            return call(*inputs)[0] if has_several else call(*inputs)

    hidden = hide_from_dynamo(lambda ctx, *grads: backward(ctx, *grads))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(hidden)}
    apply = plain_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    if gradient.backward:
        GRADIENTS[name] = gradient
    return eager


def _install(device_type: str) -> bool:
    """Whether the launcher was missing, and is there now."""
    try:
        backend = choose_backend(device_type)
    except Unavailable as cause:
        warn_once(cause.consequence)
        return False
    if registration.serves_standalone_ops(backend):
        return False
    registration.serve_standalone_ops(backend)
    return True
