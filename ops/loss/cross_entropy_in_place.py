"""Cross entropy of a chunk of logits, which are then overwritten with their gradient.

The scores are v = scale * z, or with a cap v = cap * tanh(scale * z / cap). The loss and its gradient with respect to v
are those of cross_entropy.py and cross_entropy_backward.py. The gradient that is written leaves out the factor `scale`,
so that its size does not depend on that. Columns from `classes` on are padding, and get a gradient of zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..core.addressing import as_matrix, as_vector, cdiv, index_type, offsets, power_of_two
from ..core.dtypes import HALVES, compute_type, convert, divide
from ..core.example import Arguments, Example, MainInput
from ..core.language import compiled_with, jit, tl
from ..core.overlap import write_anywhere
from ..core.plan import Plan, Scalar, ScalarArgument, Tensor, integer, require
from ..core.registry import register
from ..engines.combiners import decay, largest_finite
from ..engines.pointwise import map_elements
from ..engines.rows import load_vector
from ..scalar import libdevice
from ..scalar.arithmetic import multiply
from ..scalar.halves import cheapest
from .cross_entropy import labels_of, targets_of


class Scores(NamedTuple):
    scale: ScalarArgument
    cap: ScalarArgument | None


class Tile(NamedTuple):
    """A step along the row. Each vector stays within a thread, and keeps a maximum and a total of its own."""

    vectors: int
    vector: int
    threads: int


@jit
def _scores(z: tl.tensor, scores: tl.tuple, TANH: tl.constexpr) -> tl.tuple:
    """With their derivative by scale * z."""
    if scores.cap is None:
        return z * scores.scale, 1
    else:
        squashed = TANH(z * divide(scores.scale, scores.cap))
        return squashed * scores.cap, 1 - squashed * squashed


@compiled_with(debug=True, sanitize_overflow=False)  # for the assertion
@jit
def cross_entropy_in_place(
    logits: tl.tuple,
    grad: tl.tuple,
    labels: tl.tuple,
    scores: tl.tuple,
    losses: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    TILE: tl.tuple,
    TANH: tl.constexpr,
    HALF: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program for each row, which it reads twice."""
    COMPUTE: tl.constexpr = losses.dtype.element_ty
    STEP: tl.constexpr = TILE.vectors * TILE.vector
    row = tl.program_id(0).to(INDEX)
    lanes = (tl.arange(0, TILE.vectors)[:, None] * TILE.vector + tl.arange(0, TILE.vector)[None, :]).to(INDEX)
    target, counted, own = targets_of(labels, row, row >= 0, classes, COMPUTE)
    picked = _scores(tl.load(logits[0] + offsets(logits, (row, target)), counted, 0).to(COMPUTE), scores, TANH)[0]

    maxima, totals = -largest_finite((TILE.vectors,), COMPUTE), tl.zeros((TILE.vectors,), COMPUTE)
    weights = tl.zeros((TILE.vectors,), COMPUTE)
    for start in range(0, width, STEP):
        column = start + lanes
        v = _scores(tl.load(logits[0] + offsets(logits, (row, column)), column < width, 0).to(COMPUTE), scores, TANH)[0]
        v = tl.where(column < classes, v, -float("inf"))
        larger = tl.maximum(maxima, tl.max(v, 1))
        totals = totals * decay(maxima - larger, HALF) + tl.sum(decay(v - larger[:, None], HALF), 1)
        maxima = larger
        if labels.smoothing is not None and labels.class_weights is not None:
            weights += tl.sum(load_vector(labels.class_weights, column, column < classes, COMPUTE), 1)
    row_max = tl.max(maxima)
    log_total = tl.log(tl.sum(totals * decay(maxima - row_max, HALF)))

    mass, even = own, own
    if labels.smoothing is not None:
        own, even = own * (1 - labels.smoothing), divide(labels.smoothing, classes)
        mass = own + (labels.smoothing if labels.class_weights is None else even * tl.sum(weights))
    loss = (log_total - (picked - row_max)) * own

    if grad is not None or labels.smoothing is not None:
        if grad is not None:
            g = tl.where(counted, tl.load(grad[0] + offsets(grad, (row,))).to(COMPUTE), 0)
        tl.debug_barrier()  # every thread has read the target's logit
        spread, steps = tl.zeros((TILE.vectors,), COMPUTE), tl.cdiv(width, STEP)
        for step in range(steps):
            column = (steps - 1 - step) * STEP + lanes  # from the end, which is the likeliest to be in cache
            pointers, is_class = logits[0] + offsets(logits, (row, column)), column < classes
            v, slope = _scores(tl.load(pointers, column < width, 0).to(COMPUTE), scores, TANH)
            log_p, q = v - row_max - log_total, tl.where(column == target, own, 0)
            if labels.smoothing is not None:
                share = even
                if labels.class_weights is not None:
                    share *= load_vector(labels.class_weights, column, is_class, COMPUTE)
                spread += tl.sum(tl.where(is_class, share * log_p, 0), 1)
                q += share
            if grad is not None:
                gradient = tl.where(is_class, (decay(log_p, HALF) * mass - q) * (g * slope), 0)
                tl.store(pointers, convert(gradient, logits[0].dtype.element_ty), column < width)
        loss -= tl.sum(spread)
    tl.store(losses + row, tl.where(counted, loss, 0))


def in_place_tile(width: int, vector: int) -> Tile:
    """Two vectors a thread. With more than 512 threads only one program fits a multiprocessor, and waits alone."""
    vectors = min(1024, max(32, power_of_two(cdiv(width, vector))))
    return Tile(vectors, vector, max(32, vectors // 2))


def _chunk(x: MainInput) -> Arguments:
    rows = (math.prod(x.shape[:-1]),)
    tensors = dict(target=x.like(rows, torch.int64), weight=None, grad=x.statistic(*rows), factor=x.statistic())
    tensors["logits"] = x.like((*rows, x.shape[-1]))
    return tensors | dict(classes=x.shape[-1], ignored=-100, smoothing=None, softcap=None)


_OPTIONS = dict(namespace="xpu_extension", standalone=True, example=Example(_chunk, (2048, 32000)))


@register(
    "cross_entropy_in_place",
    "linear_cross_entropy",
    covers="[Its own page](linear-cross-entropy.md). A hit is one chunk of rows",
    **_OPTIONS,
)
def in_place(
    plan: Plan,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    classes: int,
    ignored: int,
    smoothing: Scalar | None,
    scale: Scalar,
    softcap: Scalar | None,
) -> Tensor:
    """Each row's loss. Without `grad`, each row's upstream gradient, the logits stay as they are."""
    require(len(logits.shape) == 2 and 0 < classes <= logits.shape[1])
    labels = labels_of(plan, logits.narrow(1, 0, classes), target, weight, ignored, smoothing)
    (rows, width), compute = logits.shape, compute_type(logits.dtype)
    require(grad is None or (grad.shape, grad.dtype) == ((rows,), compute))
    write_anywhere(plan, logits, [target, weight, grad])
    losses, tile = plan.allocate(compute, (rows,)), in_place_tile(width, logits.vector)
    plan.launch(
        cross_entropy_in_place,
        rows,
        logits=as_matrix(logits, 1),
        grad=as_vector(grad),
        labels=labels,
        scores=Scores(scale.passed_as(compute), softcap.passed_as(compute) if softcap else None),
        losses=losses,
        classes=integer(classes),
        width=integer(width, logits.vector),
        TILE=tile,
        TANH=cheapest(libdevice.tanh, logits.dtype),
        HALF=logits.dtype in HALVES,
        INDEX=index_type(logits, target, weight or logits, grad or logits),
        threads=tile.threads,
    )
    return losses


@register("scaled_gradient", "linear_cross_entropy", backward=True, **_OPTIONS)
def scaled_gradient(plan: Plan, x: Tensor, factor: Tensor | Scalar, dtype: torch.dtype) -> Tensor:
    """x * factor, rounded once. `mul` would first round the factor to a half-precision x's dtype."""
    plan.device.require_dtypes(x.dtype, dtype)
    require(x.dtype.is_floating_point and dtype.is_floating_point and not factor.shape)
    out = plan.allocate(dtype, x.shape)
    map_elements(plan, multiply, out, [x, factor], compute_type(x.dtype))
    return out
