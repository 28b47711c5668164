"""Backward pass of group and instance norm.

With n = (x - mean) * rstd and the upstream gradient g, let G = sum(g) and S = sum(g * n) over each channel of a sample:

    d_weight = sum(S),  d_bias = sum(G)                                      (over the samples)
    d_x = (g * weight - (sum(weight * G) + n * sum(weight * S)) / count) * rstd   (over the group's channels)

In the code, G is `grad_sum` and S is `grad_dot`. Groups too large for registers are in split_group_backward.py.
"""

from __future__ import annotations

from ...core.addressing import as_vector, cdiv, index_type, offsets
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Tensor, integer, real
from ...engines.partial_sums import allocate_partials, partial_sum_programs, sum_partials
from ...engines.rows import load_vector
from .backward_inputs import BackwardInputs
from .groups import GroupShape, channel_weights, group_tile, pivot_of, spatial_sum, subtile_masks, tile_indices
from .split_group_backward import split_group_gradients


@jit
def _load(
    source: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    columns: tl.tuple,
    masks: tl.tuple,
    TILE: tl.tuple,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    return [
        tl.load(source[0] + offsets(source, (row, channel, columns[i])), masks[i], 0).to(COMPUTE) for i in TILE.subtiles
    ]


@jit
def group_backward(
    inputs: tl.tuple,
    d_x: tl.tuple,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    samples: tl.tensor,
    groups: tl.tensor,
    extent: tl.tuple,
    per_element: tl.tensor,
    TILE: tl.tuple,
    FIXED: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program keeps to one block of groups, and takes every so-many-th sample."""
    COMPUTE: tl.constexpr = per_element.dtype
    blocks = tl.cdiv(groups, TILE.groups)
    program = tl.program_id(0).to(INDEX) // blocks
    first = tl.program_id(0).to(INDEX) % blocks * TILE.groups
    group, channel, columns = tile_indices(first, TILE)
    live = group < groups
    present = live & (channel < extent.channels)
    masks = subtile_masks(present, columns, extent.spatial_size, TILE.subtiles)
    weights = channel_weights(inputs.weight, group, channel, present, COMPUTE)
    d_weight = tl.zeros((TILE.groups, TILE.channels, 1), COMPUTE)
    d_bias = tl.zeros((TILE.groups, TILE.channels, 1), COMPUTE)

    for sample in range(program, samples, tl.num_programs(0).to(INDEX) // blocks):
        row = sample * groups + group
        g = _load(inputs.grad, row, channel, columns, masks, TILE, COMPUTE)
        values = _load(inputs.x, row, channel, columns, masks, TILE, COMPUTE)
        mean, rstd = load_vector(inputs.means, row, live, COMPUTE), load_vector(inputs.rstds, row, live, COMPUTE)
        n, grad_sum = [(value - mean) * rstd for value in values], spatial_sum(g)
        # Only a long sum in full precision shows the rounding that the pivot avoids.
        if TILE.columns * len(TILE.subtiles) > 256 and inputs.x[0].dtype.element_ty == COMPUTE:
            pivot = pivot_of(mean, rstd)
            grad_dot = (
                spatial_sum([g[i] * (values[i] - pivot) for i in TILE.subtiles]) - (mean - pivot) * grad_sum
            ) * rstd
        else:
            grad_dot = spatial_sum([g[i] * n[i] for i in TILE.subtiles])
        d_weight += grad_dot
        d_bias += grad_sum
        if d_x is not None:
            if not FIXED:
                grad_sum = tl.sum(grad_sum * weights, 1, keep_dims=True) * per_element
                grad_dot = tl.sum(grad_dot * weights, 1, keep_dims=True) * per_element
            for i in tl.static_range(len(TILE.subtiles)):
                h = g[i] * weights
                if not FIXED:
                    h = h - grad_sum - n[i] * grad_dot
                pointers = d_x[0] + offsets(d_x, (row, channel, columns[i]))
                tl.store(pointers, convert(h * rstd, d_x[0].dtype.element_ty), masks[i])

    place = (program * groups + group) * extent.channels + channel
    if weight_partials is not None:
        tl.store(weight_partials + place, convert(d_weight, weight_partials.dtype.element_ty), present)
    if bias_partials is not None:
        tl.store(bias_partials + place, convert(d_bias, bias_partials.dtype.element_ty), present)


def group_gradients(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    shape: GroupShape,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    d_x: Tensor | None,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    fixed_statistics: bool = False,
) -> None:
    """Fill whichever of the outputs are given. `fixed_statistics` were not computed from x."""
    outputs = [out for out in (d_weight, d_bias) if out]
    inputs = BackwardInputs(
        grad=shape.operand(grad),
        x=shape.operand(x),
        weight=shape._replace(samples=1).parameter(weight),
        means=as_vector(means),
        rstds=as_vector(rstds),
    )
    index = index_type(grad, x, means, rstds, weight or x)
    tile = group_tile(shape.channels, shape.spatial_size, x.dtype.itemsize, 2)
    if tile is None:
        split_group_gradients(plan, inputs, shape, d_x, d_weight, d_bias, fixed_statistics, index)
        return
    blocks, count = cdiv(shape.groups, tile.groups), shape.channels * shape.spatial_size
    programs = partial_sum_programs(x, shape.samples, shape.samples, outputs)
    partials = allocate_partials(plan, programs, outputs)
    plan.launch(
        group_backward,
        programs * blocks,
        inputs=inputs,
        d_x=d_x and shape.operand(d_x),
        weight_partials=d_weight and partials[0],
        bias_partials=d_bias and partials[-1],
        samples=integer(shape.samples),
        groups=integer(shape.groups),
        extent=shape.extent(x.vector),
        per_element=real(1 / count, compute_type(x.dtype)),
        TILE=tile.constants(),
        FIXED=fixed_statistics,
        INDEX=index,
        threads=tile.threads,
        fuse_multiply_add=count > 1,  # as in the row norms
    )
    sum_partials(plan, partials, outputs)
