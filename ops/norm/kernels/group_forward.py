"""Forward pass of group and instance norm, y = (x - mean) * rstd * weight + bias, with parameters for each channel."""

from __future__ import annotations

from ...core.addressing import as_matrix, cdiv, index_type, offsets
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Scalar, Tensor, integer, real
from ...engines.moments import Statistics, record, standardise
from .groups import GroupShape, channel_weights, group_tile, subtile_masks, tile_indices
from .split_forward import normalise_split_rows


@jit
def group_forward(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    groups: tl.tensor,
    extent: tl.tuple,
    per_element: tl.tensor,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = eps.dtype
    REFINE: tl.constexpr = x[0].dtype.element_ty == COMPUTE
    group, channel, columns = tile_indices(tl.program_id(0).to(INDEX) * TILE.groups, TILE)
    present = (group < groups) & (channel < extent.channels)
    masks = subtile_masks(present, columns, extent.spatial_size, TILE.subtiles)
    values = [tl.load(x[0] + offsets(x, (group, channel, columns[i])), masks[i], 0).to(COMPUTE) for i in TILE.subtiles]
    values, mean, variance, rstd = standardise(
        values,
        masks,
        extent.channels * extent.spatial_size,
        per_element,
        eps,
        TILE.subtiles,
        CENTRE=True,
        REFINE=REFINE,
    )
    weights = channel_weights(weight, group, channel, present, COMPUTE)
    if bias is not None:
        biases = channel_weights(bias, group, channel, present, COMPUTE)
    for i in tl.static_range(len(TILE.subtiles)):
        value = values[i] * weights
        if bias is not None:
            value += biases
        tl.store(y[0] + offsets(y, (group, channel, columns[i])), convert(value, y[0].dtype.element_ty), masks[i])
    record(statistics, group, group < groups, mean, variance, rstd)


def normalise_groups(
    plan: Plan,
    x: Tensor,
    shape: GroupShape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
    statistics: Statistics,
    y: Tensor,
) -> None:
    compute = compute_type(x.dtype)
    groups, width = shape.samples * shape.groups, shape.channels * shape.spatial_size
    index = index_type(x, weight or x, bias or x)
    tile = group_tile(shape.channels, shape.spatial_size, x.dtype.itemsize, 1)
    if tile is None:
        normalise_split_rows(
            plan,
            x=as_matrix(shape.grouped(x), 2),
            y=as_matrix(shape.grouped(y), 2),
            weight=shape.parameter(weight),
            bias=shape.parameter(bias),
            statistics=statistics,
            eps=eps.passed_as(compute),
            rows=groups,
            width=width,
            index=index,
            spatial_size=shape.spatial_size,
        )
        return
    if cdiv(groups, tile.groups) > plan.device.max_programs:
        across = tile.channels * tile.columns * tile.subtiles
        tile = tile._replace(groups=plan.device.coarsened(tile.groups, across, lambda side: cdiv(groups, side)))
    plan.launch(
        group_forward,
        cdiv(groups, tile.groups),
        x=shape.operand(x),
        y=shape.operand(y),
        weight=shape.parameter(weight),
        bias=shape.parameter(bias),
        statistics=statistics,
        eps=eps.passed_as(compute),
        groups=integer(groups),
        extent=shape.extent(x.vector),
        per_element=real(1 / width, compute),
        TILE=tile.constants(),
        INDEX=index,
        threads=tile.threads,
    )
