"""Why a call has no plan, and what strict mode makes of that."""

import enum
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._base.errors import describe, is_transient, warn_once
from ..ops.core.plan import Decline, Unsupported
from ..ops.core.registry import Op

# The reasons that a plan's guards give.
OUT_OF_RANGE = "scalar out of range"
OVERLAP = "output overlaps an input"
DETERMINISTIC = "deterministic mode"
OUT_OF_MEMORY = "out of memory"

COMPILING = "compiling"


class Compiling(Exception):
    """A block that does not wait has met kernels that are not ready."""

    def __init__(self, jobs: Sequence[Future[Any]]) -> None:
        self.jobs = jobs


class Lifetime(enum.IntEnum):
    """How long a refusal is remembered."""

    LASTING = 0
    UNTIL_NEXT_BLOCK = 1
    """The failure may pass."""
    WHILE_COMPILING = 2
    """And only for blocks that do not wait."""


class Refusal(NamedTuple):
    reason: str
    strict_error: str | None
    """The message that strict mode raises, unless the call was declined on purpose."""
    lifetime: Lifetime = Lifetime.LASTING
    jobs: Sequence[Future[Any]] = ()
    """The compilations that it stands for."""


UNCOUNTED = Refusal("", None)
"""An ordinary call of an op that has a `screen`."""


def refusal_for(op: Op, error: Exception, failure: str = "failed to build") -> Refusal:
    """`error` came from planning the call, from building its kernels, or from a user's function."""
    if isinstance(error, Compiling):
        return Refusal(COMPILING, None, Lifetime.WHILE_COMPILING, error.jobs)
    if op.screen and isinstance(error, Decline):
        return UNCOUNTED
    overload = op.overload
    opening = f"xpu_extension: {overload} cannot run on Triton:"
    if isinstance(error, Decline):
        return Refusal(str(error), f"{opening} {error}" if isinstance(error, Unsupported) else None)
    cause = describe(error)
    warn_once(f"a kernel for {overload} {failure}, so PyTorch's runs instead. {cause}", cause)
    lifetime = Lifetime.UNTIL_NEXT_BLOCK if is_transient(error) else Lifetime.LASTING
    return Refusal(f"kernel {failure}", f"{opening} its kernel {failure}. {cause}", lifetime)
