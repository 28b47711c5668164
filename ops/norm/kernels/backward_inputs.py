"""What the backward kernels of the row norms and the group norms read."""

from typing import NamedTuple

from ...core.plan import Operand


class BackwardInputs(NamedTuple):
    grad: Operand
    x: Operand
    weight: Operand | None
    means: Operand | None
    """None for RMS norm."""
    rstds: Operand | None
