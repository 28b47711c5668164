"""Plans a call for any device, present or not, by running it on meta tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from xpu_extension._launchers.variant import split
from xpu_extension._planning import Signature
from xpu_extension.ops import OPS
from xpu_extension.ops.plan import Device

META = torch.device("meta")
H100 = Device("cuda", multiprocessors=132, warp_size=32, shared_bytes=232448)


class _Planner(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.plans = device, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # A mode sees whole-tensor reductions before they turn into their `dim` overloads.
        if func is torch.ops.aten.sum.default:
            func, args = torch.ops.aten.sum.dim_IntList, (*args, [])
        if op := OPS.get(func.name().partition("::")[2]):
            signature = Signature(op)
            self.plans.append(signature.plan(signature.complete(args, kwargs), self.device, META))
        return func(*args, **kwargs)


def plans_of(call, args, device=H100):
    """The plan of each overridden op that `call(*args)` reaches. Raises `Decline` if there is none."""
    args = tree_map_only(torch.Tensor, _on_meta, args)
    with _Planner(device) as planner:
        call(*args)
    return planner.plans


def variants_of(call, args, device=H100):
    """The kernels that `call(*args)` would compile."""
    return [split(launch)[0] for plan in plans_of(call, args, device) for launch in plan.launches]


def _on_meta(tensor):
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=META)
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)
