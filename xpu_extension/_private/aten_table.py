"""What PyTorch's dispatcher knows of ATen's ops."""

import torch


def aten_overloads() -> set[str]:
    return {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}


def is_composite(name: str) -> bool:
    """Whether it has no kernel but its decomposition, which autograd then follows."""
    keys = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA"
    decomposes, *kernels = (torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys)
    return decomposes and not any(kernels)
