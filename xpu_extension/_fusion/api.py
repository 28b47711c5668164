"""`fuse` and `unfuse`."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._dtypes import FLOATS
from .._selection import Names, nearest
from .forward import install, uninstall
from .graph import Context
from .paths import joined
from .patterns import NAMES
from .program import Program
from .tracing import STORED_NAME, has_own_forward

_TELLING = {"rsqrt", "sqrt", "var", "std", "var_mean", "tanh", "sigmoid", "silu", "gelu", "group_norm", "instance_norm"}
"""A forward that names one of these, and cannot be traced, is a near miss."""
_RANKS = 3, 4, 5, 2


class Fused(NamedTuple):
    name: str
    pattern: str


class NearMiss(NamedTuple):
    name: str
    reason: str


class Fusions(list[Fused]):
    """What `fuse` fused. Printing it gives a table, with the near misses."""

    def __init__(self, fused: Iterable[Fused] = (), near_misses: Iterable[NearMiss] = ()) -> None:
        super().__init__(fused)
        self.near_misses = list(near_misses)

    def __repr__(self) -> str:
        lines = [f"Fused {len(self)} module{'s' * (len(self) != 1)}", *_grouped(self)]
        return "\n".join([*lines, "Left alone", *_grouped(self.near_misses)] if self.near_misses else lines)


def _grouped(rows: Sequence[tuple[str, str]]) -> Iterator[str]:
    """One line for the like modules of every layer."""
    groups = defaultdict(list)
    for name, text in rows:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    labels = {key: (names[0] if len(names) == 1 else key[0]) or "(the model)" for key, names in groups.items()}
    width = max(map(len, labels.values()), default=0)
    for key, names in groups.items():
        yield f"{len(names):>5}  {labels[key]:<{width}}  {key[1]}"


def fuse(model: nn.Module, *, exclude: Names = None) -> Fusions:
    """Give each module that computes a known pattern a forward that runs it as one op. The model changes in place.

    The ops run on Triton kernels inside `use_open_triton()`, and on PyTorch's elsewhere.

    Args:
        model: Any module. Its parameters, buffers, hooks and classes stay as they are.
        exclude: Patterns to leave alone: "rms_norm", "layer_norm", "tanh_gelu", "quick_gelu", "gated_mlp",
            "group_norm" or "instance_norm". The last two keep a channels_last input channels_last.
    """
    _require_module(model)
    excluded = _patterns(exclude)
    found, absorbed = Fusions(), set()
    for name, module in model.named_modules():
        pattern, miss, parts = _examine(module, excluded)
        known = module.__dict__.get(STORED_NAME)
        if known is not None and (pattern is None or known.excluded != excluded or known.module() is not module):
            uninstall(module)
        if pattern is not None and STORED_NAME not in module.__dict__:
            install(module, excluded)
        absorbed |= {joined(name, part) for part in parts}
        if pattern is not None and name not in absorbed:
            found.append(Fused(name, pattern))
        elif miss is not None and name not in absorbed:
            found.near_misses.append(NearMiss(name, miss))
    return found


def unfuse(model: nn.Module) -> None:
    """Undo `fuse`."""
    _require_module(model)
    for module in model.modules():
        uninstall(module)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _patterns(names: Names) -> tuple[str, ...]:
    given = (
        [] if names is None else list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    for name in given:
        if name not in NAMES:
            raise ValueError(f"exclude: unknown pattern {name!r}. Nearest: {nearest(str(name), NAMES)}.")
    return tuple(sorted(set(given)))


def _examine(module: nn.Module, excluded: tuple[str, ...]) -> tuple[str | None, str | None, set[str]]:
    """Its patterns, or else why it is a near miss, and the submodules that are part of a pattern.

    No input is known yet, so it tries likely ones. Each real one is traced again when it comes.
    """
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or isinstance(module, torch.jit.ScriptModule):
        return None, None, set()
    home = type(module).forward.__module__ or ""
    if home.startswith("torch.nn.modules.") and not home.endswith(("normalization", "instancenorm")):
        return None, None, set()  # most of a model, and each is one op already
    own = [tensor for tensor in module.parameters(recurse=False) if not nn.parameter.is_lazy(tensor)]
    dtype = next((tensor.dtype for tensor in own if tensor.dtype in FLOATS), torch.float32)
    counts = [value for value in module.__dict__.values() if type(value) is int and value > 1]
    width = max(own[0].shape, default=8) if own else next(iter(counts), 8)
    misses: list[str] = []
    for rank in _RANKS:
        program = Program(
            module,
            Context(dtype, rank, torch.device("cpu"), None, True),
            (2, width, *[2] * (rank - 3), width)[-rank:],
            excluded,
        )
        if program.steps and has_own_forward(module):
            return None, "its forward was replaced", set()
        if program.steps:
            return " and ".join(program.patterns), None, program.absorbed
        telling = _TELLING & {*program.ops, *code.co_names} and "child" not in program.ops
        misses += filter(None, [program.miss or (_why_untraced(module, program.failure) if telling else None)])
        if "child" in program.ops and not misses:
            break  # a container, for which no other rank will do better
    return None, misses[0] if misses else None, set()


def _why_untraced(module: nn.Module, failure: str | None) -> str | None:
    if failure is None or any(isinstance(part, nn.ModuleList) for part in module.modules()):
        return None  # a stack of layers is no near miss, though it may cap its logits with a tanh
    try:
        inspect.signature(type(module).forward).bind(module, None)
    except TypeError:
        return "its forward does not take just one tensor"
    return failure
