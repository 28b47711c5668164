"""`fuse` and `unfuse`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from .._runtime.selection import Names, nearest, spelling_of
from .forward import FusedForward
from .installation import STORED_NAME, install, uninstall
from .output_layer import DeferringForward, obstacle_to_deferring, output_layers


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


def fuse(model: nn.Module, *, exclude: Names = None, defer_logits: bool = False) -> Fusions:
    """Give each module that computes a known pattern a forward that runs it as one op. The model changes in place.

    The ops run inside `use_open_triton()`. Elsewhere a module runs its original forward.

    Args:
        model: Any module. Its parameters, buffers, hooks and classes stay as they are.
        exclude: Patterns to leave alone: "rms_norm", "layer_norm", "tanh_gelu", "quick_gelu", "gated_mlp",
            "group_norm" or "instance_norm". The last two keep a channels_last input channels_last.
        defer_logits: The output layer leaves its logits unevaluated, for a cross entropy to take in chunks. This
            needs no block.
    """
    from .forecast import forecast

    _require_module(model)
    excluded = _patterns(exclude)
    if not isinstance(defer_logits, bool):
        raise TypeError(f"defer_logits must be True or False, not {defer_logits!r}")
    layers = output_layers(model) if defer_logits else []
    found = Fusions(near_misses=[NearMiss("", "it has no output layer to defer")] * (defer_logits and not layers))
    absorbed: set[int] = set()
    for name, module in model.named_modules():
        if isinstance(module.__dict__.get(STORED_NAME), DeferringForward):
            uninstall(module)
        obstacle = obstacle_to_deferring(module) if module in layers else None
        if module in layers and obstacle is None:
            install(module, DeferringForward(module))
            found.append(Fused(name, "deferred_logits"))
            continue
        patterns, miss, parts = forecast(module, excluded)
        miss = obstacle or miss
        known = module.__dict__.get(STORED_NAME)
        if known is not None and (not patterns or known.excluded != excluded or known.module() is not module):
            uninstall(module)
        if patterns:
            forward = module.__dict__.get(STORED_NAME) or FusedForward(module, excluded)
            forward.patterns = patterns
            install(module, forward)
        absorbed |= parts
        if patterns and id(module) not in absorbed:
            found.append(Fused(name, " and ".join(patterns)))
        elif miss is not None and id(module) not in absorbed:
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
    from .patterns import OVERLOADS

    given = (
        [] if names is None else list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    known = {spelling_of(name): name for name in OVERLOADS}
    typed = [name for text in given for name in (text.split(",") if isinstance(text, str) else [text])]
    for name in typed:
        if spelling_of(str(name)) not in known:
            raise ValueError(f"exclude: unknown pattern {name!r}. Nearest: {nearest(str(name), OVERLOADS)}.")
    return tuple(sorted({known[spelling_of(name)] for name in typed}))
