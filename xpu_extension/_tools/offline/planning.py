"""Planning a call on meta tensors, as if they lay on a given device."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.signature import Signature
from ...ops.core.plan import Device, Plan
from ...ops.core.registry import Op

META = torch.device("meta")


def plan_on_meta(op: Op, args: Sequence[Any], kwargs: dict[str, Any], device: Device) -> Plan:
    """Raises `Decline` if the call would be left to PyTorch."""
    signature = Signature(op)
    return signature.plan(signature.complete(args, kwargs), device, META)
