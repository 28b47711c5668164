"""The statistics of the norms: mean, variance, and rstd = 1 / sqrt(variance + eps).

The variance always comes from deviations, never from a sum of raw squares, so that a large mean cancels nothing.
"""

from __future__ import annotations

from typing import NamedTuple

from ..core.addressing import locate, offsets
from ..core.dtypes import convert, divide
from ..core.language import jit, tl
from ..core.plan import Number, Operand, ScalarArgument, Tensor
from .rows import row_sum


class Running(NamedTuple):
    """Running statistics, which are updated in place."""

    mean: Operand | None
    variance: Operand | None
    momentum: ScalarArgument
    correction: Number
    """The factor that makes the variance unbiased."""


class RowCopy(NamedTuple):
    """A value for each row, and where to save it for the backward pass."""

    source: Operand | None
    destination: Tensor


class Statistics(NamedTuple):
    """What a forward kernel records of each row."""

    means: Tensor | None
    """None for RMS norm, which does not centre."""
    rstds: Tensor
    running: Running | None = None
    copy: RowCopy | None = None


@jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    variance += eps
    if variance.dtype.is_fp64():
        return 1 / tl.sqrt(variance)
    else:
        # rsqrt would flush a denormal to zero.
        scale = tl.where(variance < 2.0**-100, 2.0**32, 1.0)
        return tl.rsqrt(variance * scale * scale) * scale


@jit
def _quotient(total: tl.tensor, count: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """total / count, exact whenever it can be, at a fifth of the cost of a division."""
    estimate = total * reciprocal
    remainder = tl.fma(-estimate, count.to(total.dtype), total)
    return tl.where(remainder == remainder, tl.fma(remainder, reciprocal, estimate), estimate)


@jit
def _refined(mean: tl.tensor, residue: tl.tensor, variance: tl.tensor) -> tl.tuple:
    """The correction to a rounded mean, and the variance about the corrected one.

    `residue` is the mean of the deviations. It makes a constant row come out as exactly zero. Where the mean is
    smaller than the spread, the deviations are rounded more coarsely than the mean was, and it is ignored.
    """
    residue = tl.where(mean * mean > variance, residue, 0)
    variance -= residue * residue
    return residue, tl.where(variance < 0, 0, variance)


@jit
def _blend(running: tl.tuple, row: tl.tensor, live: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    pointers = running[0] + locate(row, running[1])
    value = momentum * value + (1 - momentum) * tl.load(pointers, live).to(value.dtype)
    tl.store(pointers, convert(value, running[0].dtype.element_ty), live)


@jit
def _update(running: tl.tuple, row: tl.tensor, live: tl.tensor, mean: tl.tensor, variance: tl.tensor) -> None:
    _blend(running.mean, row, live, mean, running.momentum)
    _blend(running.variance, row, live, variance * running.correction, running.momentum)


@jit
def _copy(copy: tl.tuple, row: tl.tensor, live: tl.tensor) -> None:
    tl.store(copy.destination + row, tl.load(copy.source[0] + offsets(copy.source, (row,)), live), live)


@jit
def record(
    statistics: tl.tuple, row: tl.tensor, live: tl.tensor, mean: tl.tensor, variance: tl.tensor, rstd: tl.tensor
) -> None:
    if statistics.means is not None:
        tl.store(statistics.means + row, convert(mean, statistics.means.dtype.element_ty), live)
    tl.store(statistics.rstds + row, convert(rstd, statistics.rstds.dtype.element_ty), live)
    if statistics.running is not None:
        _update(statistics.running, row, live, mean, variance)
    if statistics.copy is not None:
        _copy(statistics.copy, row, live)


@jit
def standardise(
    values: tl.tuple,
    masks: tl.tuple,
    width: tl.tensor,
    per_column: tl.tensor,
    eps: tl.tensor,
    SUBTILES: tl.tuple,
    CENTRE: tl.constexpr,
    REFINE: tl.constexpr,
) -> tl.tuple:
    """For rows in registers, (x - mean) * rstd, mean, variance and rstd. Half precision has no need to REFINE."""
    mean = 0
    if CENTRE:
        mean = _quotient(row_sum(values), width, per_column)
        values = [tl.where(masks[i], values[i] - mean, 0) for i in SUBTILES]
    variance = row_sum([value * value for value in values]) * per_column
    if CENTRE and REFINE:
        residue, variance = _refined(mean, _quotient(row_sum(values), width, per_column), variance)
        values = [value - residue for value in values]
        mean += residue
    rstd = inverse_deviation(variance, eps)
    return [value * rstd for value in values], mean, variance, rstd


@jit
def pooled(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The mean and variance of several groups together, from each one's mean and sum of squared deviations."""
    mean = divide(tl.sum(counts * means), total)
    variance = divide(tl.sum(squares + counts * (means - mean) * (means - mean)), total)
    residue, variance = _refined(mean, divide(tl.sum(counts * (means - mean)), total), variance)
    return mean + residue, variance


@jit
def streamed(
    x: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    LANES: tl.constexpr,
    SUBTILES: tl.tuple,
    CENTRE: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The mean and variance of a chunk of a row, about zero unless it may CENTRE.

    Each lane sums deviations from one of its own elements, so that what cancels is bounded by how few those are.
    A step comes in SUBTILES that share their LANES, which leaves the registers to loads in flight.
    """
    COLUMNS: tl.constexpr = LANES * len(SUBTILES)
    lane = tl.arange(0, LANES)
    pivots, sums, squares = tl.zeros((LANES,), COMPUTE), tl.zeros((LANES,), COMPUTE), tl.zeros((LANES,), COMPUTE)
    for first in range(0, length, COLUMNS):
        indices = [first + i * LANES + lane for i in SUBTILES]
        values = [
            tl.load(x[0] + offsets(x, (row, start + index)), index < length, 0, eviction_policy="evict_last")
            for index in indices
        ]
        if CENTRE:
            # The last one loaded. With the first, the compiler would put off the other loads to save registers.
            last = values[0]
            for i in tl.static_range(1, len(SUBTILES)):
                last = tl.where(indices[i] < length, values[i], last)
            pivots = tl.where(first == 0, last.to(COMPUTE), pivots)
        for i in tl.static_range(len(SUBTILES)):
            deviations = values[i].to(COMPUTE)
            if CENTRE:
                # What is masked was loaded as zero. A product is an instruction less than a choice.
                deviations -= pivots * (indices[i] < length).to(COMPUTE)
                sums += deviations
            squares += deviations * deviations
    if CENTRE:
        rounds, has_more = (length // LANES).to(COMPUTE), lane < length % LANES
        counts = tl.where(has_more, rounds + 1, rounds)
        shifts = sums * tl.where(has_more, 1 / (rounds + 1), 1 / tl.maximum(rounds, 1))
        return pooled(counts, pivots + shifts, squares - sums * shifts, length)
    else:
        return tl.zeros((), COMPUTE), divide(tl.sum(squares), length)
