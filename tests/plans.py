"""Plans a call for any device, present or not, by running it on meta tensors."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from xpu_extension._launchers.shortcuts import SHORTCUTS
from xpu_extension._tools.offline.planning import META, plan_on_meta
from xpu_extension.ops import OPS
from xpu_extension.ops.core.plan import Decline
from xpu_extension.ops.core.targets import H100
from xpu_extension.ops.core.variant import split

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd
WRAPPERS = {aten.clone.default, aten._to_copy.default, aten.stack.default}  # their kernels call ops of ours
WHOLE_TENSOR = {aten.sum.default: aten.sum.dim_IntList, aten.mean.default: aten.mean.dim}


class _Planner(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.plans = device, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # A mode sees whole-tensor reductions before they turn into their `dim` overloads.
        if func in WHOLE_TENSOR:
            func, args = WHOLE_TENSOR[func], (*args, [])
        if op := OPS.get(func.name().partition("::")[2]):
            with contextlib.suppress(Decline if op.screen else ()):
                self.plans.append(plan_on_meta(op, args, kwargs, self.device))
        elif func in WRAPPERS or torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):
            with self:
                return func._op_dk(EXPLICIT if func in WRAPPERS else COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def plans_of(call, args, device=H100):
    """The plan of each overridden op that `call(*args)` reaches. Raises `Decline` if there is none."""
    args = tree_map_only(torch.Tensor, _on_meta, args)
    # Autograd would take `_fused_rms_norm` apart on the meta device, so it is left out where it is not needed.
    trains = any(getattr(arg, "requires_grad", False) for arg in tree_leaves(args))
    with (
        torch.inference_mode(not trains),
        mock.patch.object(torch, "instance_norm", _routed("instance_norm")),
        mock.patch.object(torch._C._nn, "cross_entropy_loss", _routed("cross_entropy_loss")),
        _Planner(device) as planner,
    ):
        call(*args)
    return planner.plans


def variants_of(call, args, device=H100):
    """The kernels that `call(*args)` would compile."""
    return [split(launch)[0] for plan in plans_of(call, args, device) for launch in plan.launches]


def _routed(composite):
    """No shortcut is installed for the meta device."""
    (shortcut,) = (shortcut for shortcut in SHORTCUTS if shortcut.composite == composite)

    def route(*args):
        result = shortcut(*args)
        return getattr(aten, composite)(*args) if result is None else result

    return route


def _on_meta(tensor):
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=META)
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)
