"""What a tensor subclass without memory needs of PyTorch's internals."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .torch_api import hide_from_dynamo

T = TypeVar("T", bound=Tensor)

without_dispatch = torch._C._DisableTorchDispatch
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

_PLAIN_NODES = {
    f"{op}Backward"
    for op in (
        *("View", "UnsafeView", "ReshapeAlias", "Slice", "Select", "Transpose", "T", "Permute", "Squeeze", "Unsqueeze"),
        *("Alias", "Clone", "ToCopy", "Mul", "Div", "Tanh", "Add"),
    )
}
_DDP_SINK = "_DDPSinkBackward"
"""With `find_unused_parameters` or `static_graph`, DDP passes outputs and their gradients through it."""


def wrapper_like(subclass: type[T], blank: Tensor, device: torch.device) -> T:
    """A tensor with that dtype and layout, but no memory."""
    layout = blank.shape, blank.stride(), blank.storage_offset()
    wrapper = Tensor._make_wrapper_subclass(subclass, *layout, dtype=blank.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # or a C++ extension would get a null pointer
    return wrapper


@functools.cache
def before_data_is_set(prepare: Callable[[Tensor], None]) -> torch.library.Library:
    """From now on, `a.data = b` with a subclass on either side first calls `prepare` on each.

    The assignment takes over `b`'s memory unseen by its class, and this check is the only op that it calls.
    """
    check, library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")

    @hide_from_dynamo
    def checked(a: Tensor, b: Tensor) -> bool:
        with without_subclass_functions():
            prepare(a)
            prepare(b)
            return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, a, b)

    library.impl(check, checked, "PythonTLSSnapshot")
    return library


def follows_plainly(tensor: Tensor, origin: Any) -> bool:
    """Whether only PyTorch's own views, copies and scales lie between it and that node of autograd's graph."""
    node, output = tensor.grad_fn, tensor.output_nr
    while node is not None and node is not origin:
        name, edges = type(node).__name__, node.next_functions
        if name == _DDP_SINK and output < len(edges):
            node, output = edges[output]
        elif name.rstrip("0123456789") in _PLAIN_NODES and not isinstance(node, torch.autograd.function.FunctionCtx):
            node, output = edges[0]
        else:
            return False
    return node is not None


def is_fsdp_hook(hook: Any) -> bool:
    """FSDP2 hooks a module's outputs only to learn when their backward pass begins."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")
