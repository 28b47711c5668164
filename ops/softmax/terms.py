"""The maths that the softmax kernels share. Each of the four passes sums a term over the row, then maps every element.

With d = x - max(x), the forward result y and the upstream gradient g:

    pass                     term        result
    softmax                  exp(d)      exp(d) / total
    log_softmax              exp(d)      d - log(total)
    softmax backward         g * y       y * (g - total)
    log_softmax backward     g           g - exp(y) * total
"""

from __future__ import annotations

from typing import NamedTuple

from ..core.dtypes import divide
from ..core.language import jit, tl
from ..core.plan import Operand, Tensor
from ..engines.combiners import decay
from ..engines.rows import load_vector


class Mode(NamedTuple):
    """Which of the four passes, and whether its result is in half precision."""

    backward: bool
    log: bool
    half: bool


class LossOutputs(NamedTuple):
    """Where a kernel leaves what cross entropy needs of each row. Those not needed are None."""

    row_max: Tensor | None = None
    log_total: Tensor | None = None
    sums: Tensor | None = None
    """The sum of the results in each split of each row, as (splits, rows)."""
    class_weights: Operand | None = None
    """What each column is multiplied by in those sums."""


NO_LOSS = LossOutputs()


@jit
def term(value: tl.tensor, saved: tl.tensor, row_max: tl.tensor, MODE: tl.tuple) -> tl.tensor:
    """`value` is x or g, and `saved` is y."""
    if not MODE.backward:
        return decay(value - row_max, MODE.half)
    elif MODE.log:
        return value
    else:
        return value * saved


@jit
def result(value: tl.tensor, saved: tl.tensor, row_max: tl.tensor, total: tl.tensor, MODE: tl.tuple) -> tl.tensor:
    if MODE.backward and MODE.log:
        return value - decay(saved, MODE.half) * total
    elif MODE.backward:
        return saved * (value - total)
    elif MODE.log:
        return value - row_max - tl.log(total)
    else:
        return decay(value - row_max, MODE.half) * (
            1 / total if MODE.half else divide(tl.full((), 1, total.dtype), total)
        )


@jit
def record_row(loss: tl.tuple, row: tl.tensor, live: tl.tensor, row_max: tl.tensor, total: tl.tensor) -> None:
    if loss.row_max is not None:
        tl.store(loss.row_max + row, row_max, live)
        tl.store(loss.log_total + row, tl.log(total), live)


@jit
def weighted(loss: tl.tuple, values: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where masked."""
    if loss.class_weights is not None:
        values *= load_vector(loss.class_weights, column, mask, values.dtype)
    return tl.where(mask, values, 0)
