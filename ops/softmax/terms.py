"""The maths that the softmax kernels share. Each of the four passes sums a term over the row, then maps every element.

With d = x - max(x), the forward result y and the upstream gradient g:

    pass                     term        result
    softmax                  exp(d)      exp(d) / total
    log_softmax              exp(d)      d - log(total)
    softmax backward         g * y       y * (g - total)
    log_softmax backward     g           g - exp(y) * total

A kernel's `loss` argument is what cross entropy needs of each row: (max, log(total), sums, class weights). `sums` takes
the weighted sum of the results for each split of each row. Those not needed are None.
"""

from __future__ import annotations

from ..core.dtypes import divide
from ..core.language import jit, tl
from ..engines.rows import load_vector
from ..scalar.libdevice import exp


@jit
def decay(d: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """exp(d). Half precision has neither the need nor the time for the last bits."""
    return tl.exp2(d * 1.4426950408889634) if HALF else exp(d)


@jit
def term(value: tl.tensor, saved: tl.tensor, row_max: tl.tensor, MODE: tl.tuple) -> tl.tensor:
    """MODE is (BACKWARD, LOG, HALF). `value` is x or g, and `saved` is y."""
    if not MODE[0]:
        return decay(value - row_max, MODE[2])
    elif MODE[1]:
        return value
    else:
        return value * saved


@jit
def result(value: tl.tensor, saved: tl.tensor, row_max: tl.tensor, total: tl.tensor, MODE: tl.tuple) -> tl.tensor:
    if MODE[0] and MODE[1]:
        return value - decay(saved, MODE[2]) * total
    elif MODE[0]:
        return saved * (value - total)
    elif MODE[1]:
        return value - row_max - tl.log(total)
    else:
        return decay(value - row_max, MODE[2]) * (1 / total if MODE[2] else divide(tl.full((), 1, total.dtype), total))


@jit
def record_row(loss: tl.tuple, row: tl.tensor, live: tl.tensor, row_max: tl.tensor, total: tl.tensor) -> None:
    if loss[0] is not None:
        tl.store(loss[0] + row, row_max, live)
        tl.store(loss[1] + row, tl.log(total), live)


@jit
def weighted(loss: tl.tuple, values: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where masked."""
    if loss[3] is not None:
        values *= load_vector(loss[3], column, mask, values.dtype)
    return tl.where(mask, values, 0)
