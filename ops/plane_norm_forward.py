"""Forward pass of group and instance norm, y = (x - mean) * rstd * weight + bias, with parameters for each channel."""

from __future__ import annotations

from typing import Any

from .addressing import as_matrix, cdiv, index_type, offsets
from .dtypes import compute_type, convert
from .language import jit, tl
from .moments import record, standardise
from .plan import Plan, Scalar, Tensor, integer, real
from .planes import Planes, group_tile, tile_indices
from .rows import NO_GATE
from .wide_norm_forward import normalise_wide_rows


@jit
def plane_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    size: tl.tensor,
    per_element: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = eps.dtype
    group, channel, column = tile_indices(tl.program_id(0).to(INDEX) * GROUPS, GROUPS, CHANNELS, COLUMNS)
    present = (group < groups) & (channel < channels)
    mask = present & (column < size)
    values = tl.load(x[0] + offsets(x, (group, channel, column)), mask, 0).to(COMPUTE)
    standard, mean, variance, rstd = standardise(
        (values,), (mask,), channels * size, per_element, eps, (0,), True, x[0].dtype.element_ty == COMPUTE
    )
    values = standard[0]
    if weight is not None:
        values *= tl.load(weight[0] + offsets(weight, (group, channel)), present, 0).to(COMPUTE)
    if bias is not None:
        values += tl.load(bias[0] + offsets(bias, (group, channel)), present, 0).to(COMPUTE)
    tl.store(y[0] + offsets(y, (group, channel, column)), convert(values, y[0].dtype.element_ty), mask)
    record(statistics, group, group < groups, mean, variance, rstd)


def normalise_planes(
    plan: Plan,
    x: Tensor,
    planes: Planes,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
    statistics: tuple[Any, ...],
    y: Tensor,
) -> None:
    compute = compute_type(x.dtype)
    groups, width = planes.samples * planes.groups, planes.channels * planes.size
    index = index_type(x, weight or x, bias or x)
    tile = group_tile(planes.channels, planes.size, x.dtype.itemsize, 1)
    if tile is None:
        matrices = as_matrix(planes.split(x), 2), as_matrix(planes.split(y), 2)
        parameters = planes.parameter(weight), planes.parameter(bias)
        arguments = *matrices, *parameters, statistics, eps.passed_as(compute)
        normalise_wide_rows(plan, arguments, NO_GATE, groups, width, index, planes.size)
        return
    plan.launch(
        plane_norm,
        cdiv(groups, tile.groups),
        *(planes.operand(x), planes.operand(y), planes.parameter(weight), planes.parameter(bias)),
        *(statistics, eps.passed_as(compute), integer(groups), *planes.extent(x.vector), real(1 / width, compute)),
        *(tile.groups, tile.channels, tile.columns, index),
        threads=tile.threads,
    )
