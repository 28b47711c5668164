"""Forward pass of cross entropy on class indices.

With the log-probabilities l, a row's target t, class weights w, smoothing s and C classes, the row's loss is

    -(1 - s) * w[t] * l[t] - s / C * sum(w * l)

or zero if t is ignored. The mean divides by the sum of w[t]. The log-probabilities are written only if asked for.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.addressing import as_matrix, as_vector, cdiv, index_type, offsets
from ..core.dtypes import compute_type, convert, divide
from ..core.example import Arguments, Example, MainInput
from ..core.language import compiled_with, jit, tl
from ..core.plan import Number, Operand, Plan, Scalar, ScalarArgument, Tensor, integer, require
from ..core.registry import register
from ..engines.rows import load_vector
from ..softmax.row_kernel import softmax_rows
from ..softmax.terms import LossOutputs

NONE, MEAN, SUM = range(3)
"""ATen's numbers for the reductions."""

_BLOCK, _MOST_PROGRAMS = 256, 1024


class Labels(NamedTuple):
    """What each row is scored against, in either pass."""

    targets: Operand | None
    ignored: Number
    class_weights: Operand | None
    smoothing: ScalarArgument | None


class Totals(NamedTuple):
    loss: Tensor
    weight: Tensor | None
    """For a mean, which it divides."""


@jit
def targets_of(labels: tl.tuple, row: tl.tensor, live: tl.tensor, width: tl.tensor, COMPUTE: tl.constexpr) -> tl.tuple:
    """Each row's class, whether it counts, and its weight."""
    target = tl.load(labels.targets[0] + offsets(labels.targets, (row,)), live, 0)
    counted, valid = live & (target != labels.ignored), (target >= 0) & (target < width)
    tl.device_assert(valid, "cross_entropy: a target is out of bounds", mask=counted)
    counted &= valid
    target = target.to(row.dtype)
    if labels.class_weights is None:
        return target, counted, counted.to(COMPUTE)
    else:
        return target, counted, load_vector(labels.class_weights, target, counted, COMPUTE)


@jit
def _store_totals(totals: tl.tuple, loss: tl.tensor, weight: tl.tensor) -> None:
    if totals.weight is not None:
        tl.store(totals.weight, weight)
        loss = divide(loss, weight)
    tl.store(totals.loss, convert(loss, totals.loss.dtype.element_ty))


@compiled_with(debug=True, sanitize_overflow=False)  # for the assertion
@jit
def row_losses(
    x: tl.tuple,
    labels: tl.tuple,
    softmax: tl.tuple,
    losses: tl.tensor,
    partials: tl.tensor,
    totals: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Writes each row's loss, or each program's partial sums of the losses and of the weights, or the `totals`.

    `softmax` is the `LossOutputs` that the softmax kernel wrote.
    """
    COMPUTE: tl.constexpr = softmax.row_max.dtype.element_ty
    program, programs = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX)
    loss_sum, weight_sum = tl.zeros((BLOCK,), COMPUTE), tl.zeros((BLOCK,), COMPUTE)
    for first in range(program * BLOCK, rows, programs * BLOCK):
        row = first + tl.arange(0, BLOCK).to(INDEX)
        target, counted, weight = targets_of(labels, row, row < rows, width, COMPUTE)
        picked = tl.load(x[0] + offsets(x, (row, target)), counted, 0).to(COMPUTE)
        log_total, row_max = tl.load(softmax.log_total + row, counted, 0), tl.load(softmax.row_max + row, counted, 0)
        loss = (log_total - (picked - row_max)) * weight
        if softmax.sums is not None:
            spread = tl.zeros((BLOCK,), COMPUTE)
            for split in range(splits):
                spread += tl.load(softmax.sums + (split * rows.to(INDEX) + row), counted, 0)
            loss = (1 - labels.smoothing) * loss - divide(labels.smoothing, width) * spread
        if losses is not None:
            tl.store(losses + row, convert(loss, losses.dtype.element_ty), row < rows)
        loss_sum += loss
        weight_sum += weight
    if partials is not None:
        tl.store(partials + program, tl.sum(loss_sum))
        tl.store(partials + programs + program, tl.sum(weight_sum))
    if losses is None and partials is None:
        _store_totals(totals, tl.sum(loss_sum), tl.sum(weight_sum))


@jit
def total_loss(partials: tl.tensor, totals: tl.tuple, count: tl.tensor, SLOTS: tl.constexpr) -> None:
    slot = tl.arange(0, SLOTS)
    losses, weights = tl.load(partials + slot, slot < count, 0), tl.load(partials + count + slot, slot < count, 0)
    _store_totals(totals, tl.sum(losses), tl.sum(weights))


def class_dim(x: Tensor) -> int:
    return int(len(x.shape) > 1)


def labels_of(
    plan: Plan, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: Scalar | None
) -> Labels:
    """Check the arguments of either pass."""
    plan.device.require_dtypes(x.dtype, (weight or x).dtype)
    dim = class_dim(x)
    require(bool(x.shape) and x.dtype.is_floating_point and isinstance(target, Tensor) and target.dtype == torch.int64)
    require(target.shape == x.shape[:dim] + x.shape[dim + 1 :] and (not weight or weight.shape == (x.shape[dim],)))
    return Labels(
        targets=as_vector(target),
        ignored=integer(ignored),
        class_weights=as_vector(weight),
        smoothing=smoothing.passed_as(compute_type(x.dtype)) if smoothing else None,
    )


def _mean_loss(x: MainInput) -> Arguments:
    target = x.like(x.shape[:1] + x.shape[2:] if len(x.shape) > 1 else (), torch.int64)
    tensors = dict(target=target, weight=None, grad=x.like(()), total_weight=x.statistic())
    return tensors | dict(reduction=1, ignored=-100, smoothing=None, save=True)


EXAMPLE = Example(_mean_loss, (4096, 32000))


@register(
    "cross_entropy",
    "cross_entropy",
    namespace="xpu_extension",
    covers="Class indices, any rank, `ignore_index`, each reduction, class weights, label smoothing",
    example=EXAMPLE,
)
def cross_entropy(
    plan: Plan,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smoothing: Scalar | None,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, ...]:
    """The loss in `dtype`, the log-probabilities if it is to `save` them, and for a mean the total weight."""
    labels = labels_of(plan, x, target, weight, ignored, smoothing)
    compute, rows, dim = compute_type(x.dtype), target.numel, class_dim(x)
    log_p = plan.allocate(x.dtype, x.shape if save else (0,))
    loss = plan.allocate(dtype, target.shape if reduction == NONE else ())
    total_weight = plan.allocate(compute, () if reduction == MEAN else (0,))
    row_max, log_total = plan.allocate(compute, (rows,)), plan.allocate(compute, (rows,))
    outputs = LossOutputs(row_max, log_total, class_weights=labels.class_weights if smoothing else None)
    sums = softmax_rows(plan, x, None, log_p if save else None, dim, log=True, loss=outputs, summed=bool(smoothing))

    programs = min(cdiv(rows, _BLOCK), _MOST_PROGRAMS)
    totals = None if reduction == NONE else Totals(loss, total_weight if reduction == MEAN else None)
    partials = plan.allocate(compute, (2, programs)) if totals and programs > 1 else None
    plan.launch(
        row_losses,
        programs,
        x=as_matrix(x.with_last(dim), len(x.shape) - 1),
        labels=labels,
        softmax=LossOutputs(row_max, log_total, sums),
        losses=None if totals else loss,
        partials=partials,
        totals=None if partials else totals,
        rows=integer(rows),
        width=integer(x.shape[dim]),
        splits=sums and integer(sums.shape[0]),
        BLOCK=_BLOCK,
        INDEX=index_type(x, target, weight or x),
        threads=_BLOCK,
    )
    if partials:
        plan.launch(total_loss, 1, partials, totals, integer(programs), SLOTS=_MOST_PROGRAMS, threads=128)
    return loss, log_p, total_weight
