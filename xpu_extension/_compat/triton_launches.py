"""Sending an ordinary `kernel[grid](...)` on CPU tensors to the interpreter."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.runtime import Autotuner, JITFunction

from .triton_interpreter import interpret_call

Gate = Callable[[Callable[[], None], int], None]
"""Runs a launch or raises, given the elements in its largest tensor."""

_lock = threading.Lock()
_gates: dict[int, list[Gate]] = {}
"""By thread. Triton's own methods are replaced only while there is one."""
_originals: dict[Any, Any] = {}


@contextlib.contextmanager
def interpreting_launches(gate: Gate) -> Iterator[None]:
    """Launches from other threads, and those on a GPU's tensors, run as ever."""
    thread = threading.get_ident()
    with _lock:
        if not _gates:
            for kind, run in ((JITFunction, _run), (Autotuner, _run_untuned)):
                _originals[kind] = kind.run
                kind.run = _diverted(kind.run, run)
        _gates.setdefault(thread, []).append(gate)
    try:
        yield
    finally:
        with _lock:
            _gates[thread].pop()
            if not _gates[thread]:
                del _gates[thread]
            if not _gates:
                for kind, original in _originals.items():
                    kind.run = original


def _diverted(original: Callable[..., Any], replacement: Callable[..., None]) -> Callable[..., Any]:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        ours = threading.get_ident() in _gates and all(tensor.is_cpu for tensor in _tensors((*args, *kwargs.values())))
        return (replacement if ours else original)(kernel, *args, **kwargs)

    return run


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    # The other keywords are options for the compiler.
    bound = inspect.signature(kernel.fn).bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
    bound.apply_defaults()
    x, y, z = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    values = tuple(bound.arguments.values())
    elements = max([tensor.numel() for tensor in _tensors(values)], default=0)
    _gates[threading.get_ident()][-1](functools.partial(interpret_call, kernel, (x, y, z), values), elements)


def _run_untuned(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Timing the interpreter would say nothing, so the first configuration runs."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    config = tuner.prune_configs(kwargs)[0]
    if config.pre_hook:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    tuner.nargs = None
    tuner.fn.run(*args, **kwargs, **config.all_kwargs())
