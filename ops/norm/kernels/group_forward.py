"""Forward pass of group and instance norm, y = (x - mean) * rstd * weight + bias, with parameters for each channel."""

from __future__ import annotations

from typing import Any

from ...core.addressing import as_matrix, cdiv, index_type, offsets
from ...core.dtypes import compute_type, convert
from ...core.language import jit, tl
from ...core.plan import Plan, Scalar, Tensor, integer, real
from ...engines.moments import record, standardise
from ...engines.rows import NO_EPILOGUE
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
    channels: tl.tensor,
    spatial_size: tl.tensor,
    per_element: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUBTILES: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = eps.dtype
    group, channel, columns = tile_indices(tl.program_id(0).to(INDEX) * GROUPS, GROUPS, CHANNELS, COLUMNS, SUBTILES)
    present = (group < groups) & (channel < channels)
    masks = subtile_masks(present, columns, spatial_size, SUBTILES)
    values = [tl.load(x[0] + offsets(x, (group, channel, columns[i])), masks[i], 0).to(COMPUTE) for i in SUBTILES]
    values, mean, variance, rstd = standardise(
        values, masks, channels * spatial_size, per_element, eps, SUBTILES, True, x[0].dtype.element_ty == COMPUTE
    )
    weights = channel_weights(weight, group, channel, present, COMPUTE)
    if bias is not None:
        biases = channel_weights(bias, group, channel, present, COMPUTE)
    for i in tl.static_range(len(SUBTILES)):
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
    statistics: tuple[Any, ...],
    y: Tensor,
) -> None:
    compute = compute_type(x.dtype)
    groups, width = shape.samples * shape.groups, shape.channels * shape.spatial_size
    index = index_type(x, weight or x, bias or x)
    tile = group_tile(shape.channels, shape.spatial_size, x.dtype.itemsize, 1)
    if tile is None:
        matrices = as_matrix(shape.grouped(x), 2), as_matrix(shape.grouped(y), 2)
        parameters = shape.parameter(weight), shape.parameter(bias)
        arguments = *matrices, *parameters, statistics, eps.passed_as(compute)
        normalise_split_rows(plan, arguments, NO_EPILOGUE, groups, width, index, shape.spatial_size)
        return
    if cdiv(groups, tile.groups) > plan.device.max_programs:
        across = tile.channels * tile.columns * tile.subtiles
        tile = tile._replace(groups=plan.device.coarsened(tile.groups, across, lambda side: cdiv(groups, side)))
    plan.launch(
        group_forward,
        cdiv(groups, tile.groups),
        *(shape.operand(x), shape.operand(y), shape.parameter(weight), shape.parameter(bias)),
        *(statistics, eps.passed_as(compute), integer(groups), *shape.extent(x.vector), real(1 / width, compute)),
        *(*tile.constants(), index),
        threads=tile.threads,
    )
