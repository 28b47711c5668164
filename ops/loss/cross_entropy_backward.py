"""Backward pass of cross entropy, straight from the saved log-probabilities and with no one-hot tensor.

In the terms of cross_entropy.py, a row's loss is -sum(q * l), where q[c] = (1 - s) * w[t] * (c == t) + s / C * w[c].
With g the row's upstream gradient, divided by the total weight for a mean:

    d_x = g * (exp(l) * sum(q) - q)
"""

from __future__ import annotations

from ..core.addressing import cdiv, dims_of, index_type, offsets, operand, power_of_two
from ..core.dtypes import compute_type, convert, divide
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Plan, Scalar, Tensor, require
from ..core.registry import register
from ..engines.pointwise import Tile
from ..engines.reduction import reduce_dims
from ..engines.row_view import Matrices, body_pointers, row_bounds
from ..engines.rows import load_vector
from ..scalar.libdevice import exp
from .cross_entropy import EXAMPLE, MEAN, NONE, class_dim, labels_of, targets_of


@jit
def _gradient(
    log_p: tl.tensor, column: tl.tensor, mask: tl.tensor, factors: tl.tuple, labels: tl.tuple, OUT: tl.constexpr
) -> tl.tensor:
    """`factors` is a row's target, then g times: sum(q), the target's own term of q, and s / C."""
    target, mass, own, even = factors
    q = tl.where(column == target, own, 0)
    if labels.smoothing is not None:
        if labels.class_weights is None:
            q += even
        else:
            q += even * load_vector(labels.class_weights, column, mask, mass.dtype)
    return convert(exp(log_p.to(mass.dtype)) * mass - q, OUT)


@jit
def cross_entropy_backward(
    log_p: tl.tuple,
    d_x: tl.tuple,
    grad: tl.tuple,
    labels: tl.tuple,
    total_weight: tl.tensor,
    weight_sum: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TILE: tl.tuple,
    PEEL: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    OUT: tl.constexpr = d_x[0].dtype.element_ty
    column_blocks = tl.cdiv(width, TILE.columns).to(tl.int32)
    row_block = (tl.program_id(0) // column_blocks).to(INDEX)
    column_block = (tl.program_id(0) % column_blocks).to(INDEX)
    row = row_block * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    column = column_block * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    head, body, remainder, in_remainder = row_bounds(row_block, width, PEEL)
    live, inside = row < rows, column < body
    values = tl.load(body_pointers(log_p, row, column, PEEL), live & inside, 0)

    g = tl.load(grad[0] + offsets(grad, (row,)), live, 0).to(COMPUTE)
    if total_weight is not None:
        g = divide(g, tl.load(total_weight))
    target, counted, weight = targets_of(labels, row, live, width, COMPUTE)
    g = tl.where(counted, g, 0)
    own = g * weight
    factors = target, own, own, own
    if labels.smoothing is not None:
        own, even = own * (1 - labels.smoothing), g * divide(labels.smoothing, width)
        mass = own + (g * labels.smoothing if weight_sum is None else even * tl.load(weight_sum))
        factors = target, mass, own, even

    gradients = _gradient(values, head + column, inside, factors, labels, OUT)
    tl.store(body_pointers(d_x, row, column, PEEL), gradients, live & inside)
    if PEEL > 1:  # noqa: SIM102 (decided at compile time)
        if column_block == 0:
            leftover = tl.load(body_pointers(log_p, row, remainder, 1), in_remainder, 0)
            pointers = body_pointers(d_x, row, remainder, 1)
            tl.store(pointers, _gradient(leftover, remainder, in_remainder, factors, labels, OUT), in_remainder)


def gradient_tile(width: int, itemsize: int, peeled: int, run: int) -> Tile:
    """A few vectors for each thread share the work of finding their row's factors."""
    area, columns = 128 * 2 * VECTOR_BYTES // itemsize, max(4, power_of_two(width))
    if peeled > 1:
        return Tile(1, min(area, columns), min(128, columns * itemsize // VECTOR_BYTES))
    columns = min(columns, area // min(run, 128 // itemsize))
    return Tile(area // columns, columns, 128)


@register(
    "cross_entropy_backward",
    "cross_entropy",
    backward=True,
    namespace="xpu_extension",
    may_be_empty=("total_weight",),
    example=EXAMPLE,
)
def backward(
    plan: Plan,
    grad: Tensor,
    log_p: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    reduction: int,
    ignored: int,
    smoothing: Scalar | None,
) -> Tensor:
    labels, compute = labels_of(plan, log_p, target, weight, ignored, smoothing), compute_type(log_p.dtype)
    require(isinstance(grad, Tensor) and grad.shape == (target.shape if reduction == NONE else ()))
    require(reduction != MEAN or (total_weight.dtype, total_weight.shape) == (compute, ()))
    d_x = plan.allocate(log_p.dtype, log_p.shape)
    matrices = Matrices.along(class_dim(log_p), log_p, d_x)
    weight_sum = reduce_dims(plan, weight, None, False, compute) if weight and smoothing else None
    tile = gradient_tile(matrices.width, log_p.dtype.itemsize, matrices.peeled, matrices.run)
    row_blocks = cdiv(matrices.rows, tile.rows)
    columns = plan.device.coarsened(tile.columns, tile.rows, lambda side: row_blocks * cdiv(matrices.width, side))
    log_p_matrix, d_x_matrix = matrices.operands
    plan.launch(
        cross_entropy_backward,
        row_blocks * cdiv(matrices.width, columns),
        log_p=log_p_matrix,
        d_x=d_x_matrix,
        grad=operand(grad, dims_of(grad) or ((2, 0),)),
        labels=labels,
        total_weight=total_weight if reduction == MEAN else None,
        weight_sum=weight_sum,
        rows=matrices.rows_argument,
        width=matrices.width_argument,
        TILE=Tile(tile.rows, columns, tile.threads),
        PEEL=matrices.peeled,
        COMPUTE=compute,
        INDEX=index_type(log_p, grad, target, weight or log_p),
        threads=tile.threads,
    )
    return d_x
