"""Compiling each kernel once in a process, and several side by side."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from .._base.errors import is_transient
from .._base.progress import status
from .._base.threads import in_helper
from ..ops.core.variant import Variant
from . import triton_compiler
from .triton_compiler import NotCached, beside_others
from .triton_startup import finish_startup
from .triton_worker import are_ready, compile_in_worker

QUIET_SECONDS = 2.0
"""Waiting shows progress after this long in all, which loading from Triton's cache seldom takes."""
_waited_seconds = 0.0

MOST_IN_THREADS = 32
"""Threads compile about this many kernels in the time that the worker processes take to start."""

_cores = threading.Semaphore(min(8, os.cpu_count() or 1))
_looking = threading.Lock()
_jobs: dict[tuple[Variant, str], Job] = {}


class Job(Future[Any]):
    """The first thread to reach it runs it. So a thread that needs a kernel never queues behind the helpers."""

    def __init__(self, variant: Variant, target: Any) -> None:
        super().__init__()
        self.variant, self.target, self.has_helper = variant, target, False
        self.key = variant, repr(target)  # Intel's target holds a dict, and cannot be hashed
        self._claim = threading.Lock()

    def run(self) -> None:
        with beside_others():
            if not self._claim.acquire(blocking=False):
                return
            try:
                self.set_result(triton_compiler.run_compiler(self.variant, self.target))
            except Exception as error:
                self.set_exception(error)
            finally:
                if not self.done():  # Ctrl-C
                    self._claim.release()

    def wait(self) -> None:
        """The thread that has it may be interrupted, and then this one takes over."""
        while not self.done():
            self.run()
            wait([self], timeout=0.1)

    def compiled(self) -> Any:
        """A lasting failure is remembered too, so that each new shape does not repeat it."""
        if error := self.exception():
            if is_transient(error):
                _jobs.pop(self.key, None)
            raise error.with_traceback(None)
        return self.result()

    def _help(self, background: bool) -> None:
        if background and not self._is_cached():
            compile_in_worker(self.variant, self.target)
        with _cores:
            self.run()

    def _is_cached(self) -> bool:
        """Looking takes the GIL too, so once a kernel has been missing, the worker does it."""
        finish_startup("hash")
        with _looking, beside_others():
            if triton_compiler.was_cold:
                return False
            try:
                triton_compiler.run_compiler(self.variant, self.target, cached_only=True)
            except Exception as error:
                return not isinstance(error, NotCached)
        return True


def jobs_for(variants: Iterable[Variant], target: Any) -> list[Job]:
    name = repr(target)
    return [_jobs.get((one, name)) or _jobs.setdefault((one, name), Job(one, target)) for one in variants]


def start(jobs: Iterable[Job], background: bool = False) -> None:
    """In the `background` other processes compile. Threads start sooner, but a third of their work takes the GIL."""
    for job in jobs:
        if not (job.has_helper or job.done()):
            job.has_helper = in_helper(job._help, background)


def finish(jobs: Sequence[Job], expected: Iterable[Variant] = ()) -> None:
    """Run them side by side until each has its result or its error.

    The `expected` ones are started too, but only once a kernel has been missing from the cache: they take time to find.
    """
    global _waited_seconds
    if not (left := [job for job in dict.fromkeys(jobs) if not job.done()]):
        return
    start(left[1:], background=are_ready() or len(left) > MOST_IN_THREADS)
    for job in left:
        if triton_compiler.was_cold:
            start(jobs_for(expected, job.target), background=True)
        since, number = time.monotonic(), 1 + sum([one.done() for one in list(_jobs.values())])
        text = f"compiling kernel {number}, {job.variant.kernel.__name__}"
        with status(text) if _waited_seconds >= QUIET_SECONDS else contextlib.nullcontext():
            job.wait()
        _waited_seconds += time.monotonic() - since


def compile_variant(variant: Variant, target: Any) -> Any:
    finish(jobs := jobs_for([variant], target))
    return jobs[0].compiled()
