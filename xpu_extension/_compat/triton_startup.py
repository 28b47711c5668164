"""Triton's start-up, done beside the import of our kernels: building its driver, and hashing its own code."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from .._base.threads import in_helper

_ended: dict[str, threading.Event] = {}


@functools.cache
def begin_startup() -> None:
    with contextlib.suppress(Exception):
        from triton.runtime import cache, driver

        os.register_at_fork(after_in_child=_ended.clear)
        for name, step in (("driver", lambda: driver.active), ("hash", cache.triton_key)):
            if in_helper(_attempt, step, ended := threading.Event()):
                _ended[name] = ended


def _attempt(step: Callable[[], object], ended: threading.Event) -> None:
    """Whoever needs the step repeats it, and so gets its error."""
    with contextlib.suppress(Exception):
        step()
    ended.set()


def finish_startup(step: str) -> None:
    if ended := _ended.get(step):
        ended.wait()
