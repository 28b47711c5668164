"""Processes that compile kernels into Triton's cache. Threads would take turns at the GIL, also with the program.

They end when they have been idle for a while, or with the program. Whatever they fail to compile, the caller compiles
itself, and so gets the error.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any

from triton import knobs
from triton.runtime.cache import triton_key

from .. import ops
from .._base.processes import start_helper
from .._base.threads import in_helper
from ..ops.core.language import jit
from ..ops.core.variant import Variant
from .triton_compiler import run_compiler

IDLE_SECONDS = 30.0
"""Long enough for a large graph's capture, which starts the workers."""
MOST_WORKERS = 12

_PACKAGE = ops.__name__.partition(".")[0]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Only our own kernels go by name: importing a user's module could do anything."""
        if not hasattr(value, "cache_key"):
            return NotImplemented
        if recipe := getattr(value, "recipe", None):
            return recipe
        module, name = value.fn.__module__, value.fn.__qualname__
        is_ours = type(value) is jit and module.startswith(f"{_PACKAGE}.")
        if is_ours and getattr(sys.modules[module], name, None) is value:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        raise pickle.PicklingError(name)


def request_for(variant: Variant, target: Any) -> bytes | None:
    """None for a user's kernel."""
    with contextlib.suppress(Exception), io.BytesIO() as stream:
        _Pickler(stream).dump((variant, target))
        return stream.getvalue()
    return None


class _Workers:
    """The program's end of one helper process, which forks the workers once it has done their imports."""

    def __init__(self) -> None:
        self.is_ready = False
        self.waiting: dict[int, threading.Event] = {}
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._ours, self._theirs = Pipe()

    def compile(self, request: bytes) -> None:
        with _lock:
            if _workers is not self:
                return
            self.waiting[number := next(self._numbers)] = done = threading.Event()
        with contextlib.suppress(OSError), self._sending:
            self._ours.send((number, request, knobs.cache.dir))
        done.wait()

    def serve(self) -> None:
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as ending:
            with self._theirs:
                helper = ending.enter_context(start_helper(work, stdin=self._theirs.fileno()))
            ending.callback(os.killpg, helper.pid, signal.SIGKILL)
            self.is_ready = self._ours.recv()
            while (has_answer := self._ours.poll(IDLE_SECONDS)) or not self._retire(if_idle=True):
                if has_answer:
                    self.waiting.pop(self._ours.recv()).set()
        self._retire(if_idle=False)
        for done in self.waiting.values():
            done.set()
        with self._sending:
            self._ours.close()

    def _retire(self, if_idle: bool) -> bool:
        global _workers
        with _lock:
            if if_idle and self.waiting:
                return False
            _workers = None if _workers is self else _workers
        return True


_lock = threading.Lock()
_workers: _Workers | None = None


def _forget() -> None:
    """A forked child would read its parent's answers."""
    global _lock, _workers
    _lock, _workers = threading.Lock(), None


os.register_at_fork(after_in_child=_forget)


def start_workers() -> _Workers | None:
    """Returns at once. They take a few seconds to import PyTorch."""
    global _workers
    with _lock, contextlib.suppress(OSError):
        if _workers is None and in_helper((workers := _Workers()).serve):
            _workers = workers
    return _workers


def are_ready() -> bool:
    return bool((workers := _workers) and workers.is_ready)


def compile_in_worker(variant: Variant, target: Any) -> None:
    """Waits until a worker has had its try."""
    if (request := request_for(variant, target)) and (workers := start_workers()):
        workers.compile(request)


def _compile(request: bytes, cache_folder: str) -> None:
    knobs.cache.dir = cache_folder
    run_compiler(*pickle.loads(request))


def work() -> None:
    program, sending = Connection(os.dup(0)), threading.Lock()

    def answer(message: object, *_: object) -> None:
        with sending:
            program.send(message)

    try:
        triton_key()
        count = min(MOST_WORKERS, max(1, len(os.sched_getaffinity(0)) - 1))
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), program.close)
        pool.submit(int).result()
        answer(True)
        while True:
            number, *job = program.recv()
            pool.submit(_compile, *job).add_done_callback(functools.partial(answer, number))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a group of its own, which holds the workers
