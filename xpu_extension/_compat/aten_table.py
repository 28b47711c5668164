"""What PyTorch's dispatcher knows of ATen's ops."""

import torch


def aten_overloads() -> set[str]:
    return {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}


def is_composite(name: str) -> bool:
    """Whether it has no kernel but its decomposition, which autograd then follows."""
    keys = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA"
    decomposes, *kernels = (torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys)
    return decomposes and not any(kernels)


def storage_id(tensor: torch.Tensor) -> int:
    """The same for tensors that alias each other, and unlike an address, not for a copy-on-write clone."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
