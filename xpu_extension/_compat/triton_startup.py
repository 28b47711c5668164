"""Triton's start-up, done beside the import of our kernels: building its driver, and hashing its own code."""

import contextlib
import functools
from collections.abc import Callable

from .._base.threads import Helper, in_helper

_helpers: dict[str, Helper | None] = {}


@functools.cache
def begin_startup() -> None:
    with contextlib.suppress(Exception):
        from triton.runtime import cache, driver

        _helpers["hash"] = in_helper(_attempt, cache.triton_key)
        _helpers["driver"] = in_helper(_attempt, lambda: driver.active)


def _attempt(step: Callable[[], object]) -> None:
    """Whoever needs the step repeats it, and so gets its error."""
    with contextlib.suppress(Exception):
        step()


def finish_startup(step: str) -> None:
    if helper := _helpers.get(step):
        helper.join()
