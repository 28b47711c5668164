"""What a module is likely to be fused as. No input is known yet, so likely ones are traced."""

from __future__ import annotations

import inspect
import itertools
from typing import NamedTuple

import torch
from torch import nn

from .._base.dtypes import FLOATS
from .installation import slot_of
from .program import Program
from .tracer.graph import Context

_RANKS = 3, 4, 5, 2
_TELLING = {"rsqrt", "sqrt", "var", "std", "var_mean", "tanh", "sigmoid", "silu", "gelu", "group_norm", "instance_norm"}
"""A forward that names one of these may be a near miss, though its module is more than a leaf or a few of them."""
NOT_ONE_TENSOR = "its forward does not take just one tensor"


class Forecast(NamedTuple):
    patterns: list[str] = []  # noqa: RUF012
    miss: str | None = None
    absorbed: frozenset[int] = frozenset()
    """The ids of the submodules that are part of a pattern."""


def forecast(module: nn.Module, excluded: tuple[str, ...]) -> Forecast:
    if isinstance(module, torch.jit.ScriptModule):
        return Forecast()
    forward = type(module).forward
    if forward is nn.RMSNorm.forward:
        return Forecast(miss="it is PyTorch's own, which a block serves if its input has its weight's dtype")
    is_a_library_op = f"{getattr(forward, '__module__', '')}".startswith(("torch.nn.modules.", "xpu_extension."))
    if is_a_library_op and forward not in (nn.GroupNorm.forward, nn.InstanceNorm2d.forward):
        return Forecast()  # most of a model
    if any(isinstance(part, nn.ModuleList) and any(map(_has_children, part)) for part in module.children()):
        return Forecast()  # a stack of layers
    own = [tensor for tensor in module.parameters(recurse=False) if not nn.parameter.is_lazy(tensor)]
    dtype = next((tensor.dtype for tensor in own if tensor.dtype in FLOATS), torch.float32)
    device = next((one.device for one in itertools.chain(module.parameters(), module.buffers())), torch.device("cpu"))
    counts = [value for value in module.__dict__.values() if type(value) is int and value > 1]
    width = max(own[0].shape, default=8) if own else next(iter(counts), 8)
    misses: list[str] = []
    for rank in _RANKS:
        shape = (2, width, *[2] * (rank - 3), width)[-rank:]
        program = Program(module, Context(dtype, rank, device, None, True), shape, excluded)
        if program.patterns and slot_of(module) is None:
            return Forecast(miss="its forward was replaced")
        if program.patterns:
            return Forecast(program.patterns, None, frozenset(program.absorbed))
        misses += filter(None, [program.miss or _why_untraced(module, program)])
        if NOT_ONE_TENSOR in misses or ("child" in program.ops and not misses):
            break  # no other rank will do better
    return Forecast(miss=misses[0] if misses else None)


def _has_children(module: nn.Module | None) -> bool:
    return module is not None and any(True for _ in module.children())


def _why_untraced(module: nn.Module, program: Program) -> str | None:
    """Only for a module that is small enough to be a pattern."""
    names = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
    is_small = _TELLING & {*program.ops, *names} or not any(map(_has_children, module.children()))
    if not program.failure or not is_small or any(isinstance(part, nn.ModuleList) for part in module.modules()):
        return None
    try:
        inspect.signature(type(module).forward).bind(module, None)
    except (TypeError, ValueError):
        return NOT_ONE_TENSOR
    return program.failure
