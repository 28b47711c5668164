"""One run of Triton's compiler, and which work may overlap with it."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, code_generator

from .._base.threads import is_helper
from ..ops.core.plan import TYPE_NAMES, Kind, TargetFlag
from ..ops.core.variant import Variant, leaves, nest
from .triton_mangling import tell_nestings_apart
from .triton_startup import finish_startup

_lock = threading.RLock()
_running: set[Future[None]] = set()
_exiting = False

was_cold = False
"""Whether some kernel has been missing from Triton's cache."""


class NotCached(Exception):
    pass


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Nothing is compiled meanwhile. The interpreter needs that, since it rewires `triton.language` while it runs."""
    with _lock:
        if _running:
            wait(list(_running))
        yield


@contextlib.contextmanager
def beside_others() -> Iterator[None]:
    """For work in PyTorch's or Triton's C++, in the middle of which a process must neither fork nor end."""
    ticket: Future[None] = Future()
    try:
        with _lock:
            if _exiting and is_helper():
                raise SystemExit
            _running.add(ticket)
        yield
    finally:
        _running.discard(ticket)
        ticket.set_result(None)


def _before_fork() -> None:
    _lock.acquire()
    wait(list(_running))


@atexit.register
def _before_exit() -> None:
    global _exiting
    with alone():
        _exiting = True


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Warnings:
    """Triton saves and restores the process's warning filters at each node. A helper would undo the program's."""

    def __getattr__(self, name: str) -> Any:
        if name in ("catch_warnings", "simplefilter") and is_helper():
            return lambda *args, **kwargs: contextlib.nullcontext()
        return getattr(warnings, name)


code_generator.warnings = _Warnings()
_KEY_SUFFIX = tell_nestings_apart()


class _Source(ASTSource):
    cached_only = False

    def hash(self) -> str:
        return super().hash() + _KEY_SUFFIX

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        """Triton calls this when its cache lacks the kernel."""
        global was_cold
        was_cold = True
        if self.cached_only:
            raise NotCached
        return super().make_ir(*args, **kwargs)


def constant(value: Any, backend: str | None = None) -> Any:
    if value is TargetFlag.MAY_DROP_VOLATILE:
        return backend != "cuda"
    return tl.str_to_ty(TYPE_NAMES[value], None) if isinstance(value, torch.dtype) else value


def run_compiler(variant: Variant, target: Any, cached_only: bool = False) -> Any:
    """Needs no device. Call it `alone` or `beside_others`."""
    types, constants, attributes = [], {}, {}
    for path, item in leaves(variant.parameters):
        types.append(item.type if isinstance(item, Kind) else "constexpr")
        if not isinstance(item, Kind):
            constants[path] = constant(item, target.backend)
        elif item.divisor > 1:
            attributes[path] = [["tt.divisibility", item.divisor]]
    signature = dict(zip(variant.kernel.arg_names, nest(variant.parameters, iter(types)), strict=True))
    options = {"num_warps": variant.warps, "num_stages": 1, "enable_fp_fusion": variant.fuse_multiply_add}
    options |= getattr(variant.kernel, "compiler_options", {})
    source = _Source(variant.kernel, signature, constants, attributes)
    source.cached_only = cached_only
    finish_startup("hash")
    return triton.compile(source, target, options)
