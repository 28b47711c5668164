"""A process that compiles kernels into Triton's cache, for a program that must not be slowed meanwhile.

It ends when it has been idle for a while, or with the program. Whatever it fails to compile, the caller compiles
itself, and so gets the error.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .. import ops
from .._base.processes import start_helper
from .._base.threads import in_helper
from ..ops.core.language import jit
from ..ops.core.variant import Variant
from .triton_compiler import run_compiler

IDLE_SECONDS = 10.0

_changed = threading.Condition()
_requests: dict[threading.Event, bytes] = {}
_is_served = False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Only built-in kernels go by name: importing a user's module could do anything."""
        if not hasattr(value, "cache_key"):
            return NotImplemented
        module, name = value.fn.__module__, value.fn.__qualname__
        if type(value) is jit and module.startswith(ops.__name__) and getattr(sys.modules[module], name, None) is value:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        raise pickle.PicklingError(name)


def request_for(variant: Variant, target: Any) -> bytes | None:
    """None for a user's kernel or a generated one."""
    with contextlib.suppress(Exception), io.BytesIO() as stream:
        _Pickler(stream).dump((variant, target))
        return stream.getvalue()
    return None


def compile_in_worker(variant: Variant, target: Any) -> None:
    """Waits until the worker has had its try."""
    global _is_served
    if (request := request_for(variant, target)) is None:
        return
    with _changed:
        if not (_is_served := _is_served or in_helper(_serve)):
            return
        _requests[done := threading.Event()] = request
        _changed.notify()
    done.wait()


def _take_requests() -> dict[threading.Event, bytes]:
    global _is_served
    with _changed:
        _is_served = bool(_changed.wait_for(_requests.__len__, IDLE_SECONDS))
        batch = dict(_requests)
        _requests.clear()
        return batch


def _serve() -> None:
    ours, theirs = Pipe()
    with ours, contextlib.ExitStack() as ending:
        with contextlib.suppress(OSError, EOFError):
            with theirs:
                worker = ending.enter_context(start_helper(work, stdin=theirs.fileno()))
            ending.callback(worker.kill)
            ours.recv()
        while batch := _take_requests():
            with contextlib.suppress(OSError, EOFError):
                ours.send(list(batch.values()))
                ours.recv()
            for done in batch:
                done.set()


def _compile(request: bytes) -> None:
    with contextlib.suppress(Exception):
        run_compiler(*pickle.loads(request))


def work() -> None:
    with Connection(os.dup(0)) as program, contextlib.suppress(OSError, EOFError):
        while True:
            program.send("ready")
            with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
                pool.map(_compile, program.recv())
