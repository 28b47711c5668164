"""`var`, `std`, `var_mean` and `std_mean` in one reading.

A state holds a count, a pivot, and the sums of the deviations from that pivot and of their squares. The pivot follows
the mean, so a large mean cancels nothing, and the sum of deviations keeps what rounding the pivot has lost.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..core.dtypes import compute_type, divide
from ..core.language import jit, tl
from ..core.plan import Decline, Plan, Tensor, real, require
from ..core.registry import register
from ..engines.combiners import Combiner, total_of, zeros
from ..engines.reduction import Reduction, axes_of, chain_for, reduce
from ..scalar.powers import root


@jit
def _add(state: tl.tuple, terms: tl.tuple, masks: tl.tuple, positions: tl.tuple) -> tl.tuple:
    count, pivot, residue, squares = state
    # The smaller of two elements is seldom an outlier, about which the first squares would lose digits.
    LAST: tl.constexpr = len(terms) - 1
    smaller = tl.where(masks[LAST] & (tl.abs(terms[LAST]) < tl.abs(terms[0])), terms[LAST], terms[0])
    pivot = tl.where(count == 0, smaller, pivot)
    present = [mask.to(pivot.dtype) for mask in masks]
    for i in tl.static_range(len(terms)):
        # What is masked was read as zero. A product is an instruction less than a choice.
        deviation = terms[i] - pivot * present[i]
        residue += deviation
        squares += deviation * deviation
    count += total_of(present)
    # Any pivot near the mean will do, and this is the cheapest way to divide roughly.
    scale = tl.rsqrt(tl.maximum(count, 1))
    moved = pivot + residue * scale * scale
    shift = moved - pivot
    left = residue - count * shift
    return count, moved, left, squares - shift * (residue + left)


@jit
def _merge(state: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    counts, pivots, residues, squares = state
    count = tl.sum(counts, AXIS, keep_dims=True)
    # Averaging about one of the pivots keeps a constant row exact, however large.
    anchor = tl.where(count > 0, tl.max(tl.where(counts > 0, pivots, -float("inf")), AXIS, keep_dims=True), 0)
    pivot = anchor + tl.sum(counts * (pivots - anchor), AXIS, keep_dims=True) * (1 / tl.maximum(count, 1))
    shifts = pivots - pivot
    moved = residues + counts * shifts
    squares += shifts * (residues + moved)
    return count, pivot, tl.sum(moved, AXIS, keep_dims=True), tl.sum(squares, AXIS, keep_dims=True)


@jit
def _variance_and_mean(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    _, pivot, residue, squares = state
    per_element, freedom = parameters
    shift = residue * per_element
    squares -= residue * shift
    return divide(tl.where(squares < 0, 0, squares), freedom), pivot + shift


@jit
def _deviation_and_mean(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    variance, mean = _variance_and_mean(state, parameters)
    return root(variance), mean


def spread(
    combiner: Combiner,
    outputs: int,
    plan: Plan,
    x: Tensor,
    dims: Sequence[int] | None,
    correction: float | None,
    keepdim: bool,
) -> tuple[Tensor, ...]:
    plan.device.require_dtypes(x.dtype)
    require(x.dtype.is_floating_point and not isinstance(correction, complex))
    axes = axes_of(x, dims, keepdim)
    freedom = axes.length - (1 if correction is None else correction)
    if not freedom > 0:
        raise Decline("no degrees of freedom")  # of which PyTorch warns
    # PyTorch's CPU kernel alone sums fp32 in double precision.
    compute = torch.float64 if plan.device.type == "cpu" and x.dtype == torch.float32 else compute_type(x.dtype)
    parameters = real(1 / axes.length, compute), real(freedom, compute)
    reduction = Reduction(combiner, x.dtype, (compute,) * 4, chain_for(x.dtype), parameters)
    return reduce(plan, reduction, x, axes, *[x.dtype] * outputs)


for _name, _finish in ("var", _variance_and_mean), ("std", _deviation_and_mean):
    for _outputs, _op in enumerate([_name, f"{_name}_mean"], 1):
        register(f"{_op}.correction", _op, covers="Any set of dimensions and any `correction`", keyed=("correction",))(
            functools.partial(spread, Combiner(zeros, _add, _merge, _finish), _outputs)
        )
