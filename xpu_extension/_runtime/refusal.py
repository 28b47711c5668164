"""Why a call has no plan, and what strict mode makes of that."""

from typing import NamedTuple

from .._base.errors import describe, is_transient, warn_once
from ..ops.core.plan import Decline, Unsupported
from ..ops.core.registry import Op

# The reasons that a plan's guards give.
OUT_OF_RANGE = "scalar out of range"
OVERLAP = "output overlaps an input"
DETERMINISTIC = "deterministic mode"
OUT_OF_MEMORY = "out of memory"


class Refusal(NamedTuple):
    reason: str
    strict_error: str | None
    """The message that strict mode raises, unless the call was declined on purpose."""
    transient: bool = False
    """The failure may pass, so it is remembered only until the next block opens."""


UNCOUNTED = Refusal("", None)
"""An ordinary call of an op that has a `screen`."""


def refusal_for(op: Op, error: Exception, failure: str = "failed to build") -> Refusal:
    """`error` came from planning the call, from building its kernels, or from a user's function."""
    if op.screen and isinstance(error, Decline):
        return UNCOUNTED
    overload = op.overload
    opening = f"xpu_extension: {overload} cannot run on Triton:"
    if isinstance(error, Decline):
        return Refusal(str(error), f"{opening} {error}" if isinstance(error, Unsupported) else None)
    cause = describe(error)
    warn_once(f"a kernel for {overload} {failure}, so PyTorch's runs instead. {cause}", cause)
    return Refusal(f"kernel {failure}", f"{opening} its kernel {failure}. {cause}", is_transient(error))
