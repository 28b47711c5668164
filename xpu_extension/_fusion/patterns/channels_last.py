"""PyTorch's group and instance norm, which would copy a channels_last input and return a contiguous result."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._base.dtypes import widened
from ..._custom_ops.norms import channels_last_norm
from ..tracer.graph import Unrecognised
from .regions import Match, Region

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def match(region: Region) -> Match | None:
    root = region.root
    if root.op not in ("group_norm", "instance_norm"):
        return None
    x, *parameters = root.operands
    memory_format, groups, eps = _FORMATS.get(len(x.shape)), root.options["groups"], root.options["eps"]
    if memory_format is None or region.sources != [x] or any(one.op not in ("input", "cast") for one in x.ancestry()):
        raise Unrecognised("it does not normalise a batch of images as it comes")
    # Elsewhere PyTorch raises, on some devices at least.
    usual = {root.dtype, widened(root.dtype)} if root.op == "instance_norm" else {root.dtype}
    dtypes = {one.dtype for one in parameters if one}
    if len(dtypes) > 1 or not (dtypes <= usual or (root.dtype != x.dtype and torch.float64 not in dtypes)):
        raise Unrecognised("its parameters are in another dtype than its input")
    shapes = {one.shape for one in parameters if one}

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
        if x.is_contiguous() or not x.is_contiguous(memory_format=memory_format):
            return None
        channels = x.shape[1]
        if shapes - {(channels,)} or (groups is not None and (groups < 1 or channels % groups)):
            return None
        return channels_last_norm(x, weight, bias, eps, root.dtype, groups or channels)

    return Match(root.op, root.operands, run)
