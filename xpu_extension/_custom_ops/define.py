"""The one way to define an op of our own, for the launchers to serve."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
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
from .._runtime.backend import Unavailable, choose_backend

NAMESPACE = "xpu_extension"

Save = Callable[[Any, tuple[Any, ...], Any], None]
Backward = Callable[..., Sequence[Tensor | None]]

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
    save: Save | None = None,
    backward: Backward | None = None,
    *,
    differentiable: int = 1,
    standalone: bool = False,
) -> CustomOp:
    """Define the op `xpu_extension::<name>`, with its gradient if `save` and `backward` are given.

    Args:
        schema: As for `torch.library.define`.
        decomposition: The op in ATen ops. It has the role that PyTorch's own kernel has for an ATen op.
        fake: Gives the results' metadata, if the decomposition is too slow for that.
        save: Takes `(ctx, inputs, output)`, as a `setup_context` does.
        backward: Takes `ctx` and the gradient of each differentiable result. Returns those of the leading inputs, and
            may give anything for one that needs none.
        differentiable: How many of the results, from the first. With several, a gradient may be None.
        standalone: Users call it by name, so on a GPU it runs its kernels with or without a block.
    """

    def first_call(*args: Any) -> Any:
        """On a GPU it installs the launcher for that device, and goes round again to reach it."""
        return op(*args) if not args[0].is_cpu and _install(args[0].device.type) else decomposition(*args)

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = overload_of(NAMESPACE, name)
    _library.impl(name, hide_from_dynamo(first_call if standalone else decomposition), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake or decomposition, lib=_library)
    return CustomOp(op, _with_autograd(op, name, save, backward, differentiable) if save and backward else op)


def _with_autograd(op: Any, name: str, save: Save, backward: Backward, differentiable: int) -> Callable[..., Tensor]:
    """Registers the gradient, and returns a function that gets the same through a plain `autograd.Function`.

    That takes under half the host time, but is for eager calls on plain tensors alone.
    """

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = grads[:differentiable]
        found = () if grads[0] is None and grads[-1] is None else backward(ctx, *grads)
        return tuple([one if needed else None for one, needed in itertools.zip_longest(found, ctx.needs_input_grad)])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(*(output[differentiable:] if isinstance(output, tuple | list) else ()))
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    call, has_several = kernel_caller(op), len(schema_of(op).returns) > 1

    def forward(ctx: Any, *inputs: Any) -> Any:
        with below_autograd():
            output = call(*inputs)
        save(ctx, inputs, output)
        if differentiable == 1:
            return output[0] if has_several else output
        ctx.set_materialize_grads(False)
        return output[:differentiable]

    def eager(*inputs: Any) -> Tensor:
        if torch.is_grad_enabled() and any_requires_grad(*inputs):
            return apply(*inputs) if differentiable == 1 else apply(*inputs)[0]
        with below_autograd():
            return call(*inputs)[0] if has_several else call(*inputs)

    hidden = hide_from_dynamo(lambda ctx, *grads: gradients(ctx, *grads))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(hidden)}
    apply = plain_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))
    torch.library.register_autograd(op, gradients, setup_context=setup_context, lib=_library)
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
