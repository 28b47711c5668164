"""Norms on the column engine, where a group is a few neighbouring columns over all rows of a sample.

The maths is in group_backward.py. Each pass first measures two numbers for each column: forward the mean and the sum of
squared deviations, backward G and S. `column_forward` and `column_backward` pool those and write the result in one
launch, so that their second reading comes from cache. Larger groups take the last three kernels in turn.
"""

from __future__ import annotations

from typing import NamedTuple

from ...core.dtypes import convert, divide
from ...core.language import jit, tl
from ...core.plan import Operand, Tensor
from ...engines.columns import column_moments, column_sums, map_columns, merged, place_of, rows_of
from ...engines.moments import inverse_deviation, record
from ...engines.rows import load_vector
from ...engines.split_rows import exchange, nothing_known
from .groups import pivot_of


class Parameters(NamedTuple):
    weight: Operand | None
    bias: Operand | None
    by_group: bool
    """As batch norm's are. Group norm has a value for each column."""


class Saved(NamedTuple):
    means: Operand | None
    rstds: Operand | None


class Pair(NamedTuple):
    """The two numbers of each column or group. For the parameters' gradients, d_bias and d_weight."""

    first: Tensor | None
    second: Tensor | None


@jit
def _gradient_terms(constants: tl.tuple, values: tl.tuple) -> tl.tuple:
    grad, x = values
    return grad, grad * (x - constants[0])


@jit
def _normalised(constants: tl.tuple, values: tl.tuple) -> tl.tensor:
    mean, scale, shift = constants
    return (values[0] - mean) * scale + shift


@jit
def _input_gradient(constants: tl.tuple, values: tl.tuple) -> tl.tensor:
    mean, scale, grad_sum, grad_dot = constants
    grad, x = values
    return grad * scale - grad_sum - (x - mean) * grad_dot


@jit
def _group_of(place: tl.tuple, extent: tl.tuple, size: tl.tensor) -> tl.tensor:
    """Each column's group among those of all samples."""
    column = place.sample * extent.columns + place.column
    return column if size is None else column // size


@jit
def _parameter(
    vector: tl.tuple, ABSENT: tl.constexpr, place: tl.tuple, size: tl.tensor, BY_GROUP: tl.constexpr, like: tl.tensor
) -> tl.tensor:
    if vector is None:
        return tl.full(like.shape, ABSENT, like.dtype)
    elif BY_GROUP and size is not None:
        return load_vector(vector, place.column // size, place.present, like.dtype)
    else:
        return load_vector(vector, place.column, place.present, like.dtype)


@jit
def _gradient_sums(
    grad: tl.tuple,
    x: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    place: tl.tuple,
    split: tl.tensor,
    extent: tl.tuple,
    TILE: tl.tuple,
) -> tl.tuple:
    pivot = pivot_of(mean, rstd)
    grad_sum, grad_dot = column_sums((grad, x), (pivot,), _gradient_terms, place, split, extent, TILE, mean.dtype)
    return grad_sum, (grad_dot - (mean - pivot) * grad_sum) * rstd


@jit
def _store_pair(pair: tl.tuple, at: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> None:
    if pair.first is not None:
        tl.store(pair.first + at, convert(first, pair.first.dtype.element_ty), mask)
    if pair.second is not None:
        tl.store(pair.second + at, convert(second, pair.second.dtype.element_ty), mask)


@jit
def _own_partials(place: tl.tuple, extent: tl.tuple) -> tl.tensor:
    return (place.sample * extent.splits + place.split) * extent.columns + place.column


@jit
def _unit_groups(place: tl.tuple, extent: tl.tuple, size: tl.tensor, GROUPS: tl.constexpr) -> tl.tuple:
    """The unit's groups among those of all samples, and whether each of them is one."""
    start = place.unit % tl.cdiv(extent.columns, extent.block) * extent.block
    lane, step = tl.arange(0, GROUPS)[None, :], 1 if size is None else size
    group = (place.sample * extent.columns + start) // step + lane
    return group, lane * step < tl.minimum(extent.block, extent.columns - start)


@jit
def _picked(row: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Triton 3.6 compiles such a gather only in one dimension."""
    return tl.gather(tl.reshape(row, (row.shape[1],)), tl.minimum(index, row.shape[1] - 1), 0)


@jit
def _by_group(values: tl.tensor, size: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    """From a value for each column to a row for each group, padded with zeros."""
    lane = tl.arange(0, GROUPS.rows * GROUPS.columns)
    column = lane // GROUPS.columns * size + lane % GROUPS.columns
    padded = tl.where(lane % GROUPS.columns < size, _picked(values, column), 0)
    return tl.reshape(padded, (GROUPS.rows, GROUPS.columns))


@jit
def _pooled(values: tl.tensor, size: tl.tensor, GROUPS: tl.tuple) -> tl.tensor:
    """From a value for each column to the sum for each group."""
    if size is None:
        return values
    else:
        return tl.sum(_by_group(values, size, GROUPS), 1)[None, :]


@jit
def _spread(values: tl.tensor, size: tl.tensor, TILE: tl.tuple) -> tl.tensor:
    """From a value for each group to that of each column's group."""
    if size is None:
        return values
    else:
        return _picked(values, tl.arange(0, TILE.columns) // size)[None, :]


@jit
def _group_moments(
    x: tl.tuple,
    place: tl.tuple,
    split: tl.tensor,
    extent: tl.tuple,
    size: tl.tensor,
    TILE: tl.tuple,
    GROUPS: tl.tuple,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    means, squares = column_moments(x, place, split, extent, TILE, COMPUTE)
    if size is None:
        return means, squares
    else:
        rows = rows_of(split, extent, TILE.rows * len(TILE.subtiles)).to(COMPUTE)
        counts = tl.where(tl.arange(0, GROUPS.columns)[None, :] < size, rows, 0)
        mean, square = merged(
            counts, rows * size, _by_group(means, size, GROUPS), 0, _by_group(squares, size, GROUPS), 1
        )
        return tl.reshape(mean, (1, GROUPS.rows)), tl.reshape(square, (1, GROUPS.rows))


@jit
def _by_split(words: tl.tensor, GROUPS: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.reshape(words.to(COMPUTE, bitcast=True), (words.shape[0] // GROUPS, GROUPS))


@jit
def _write_result(
    x: tl.tuple,
    y: tl.tuple,
    parameters: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    place: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    TILE: tl.tuple,
) -> None:
    scale = rstd * _parameter(parameters.weight, 1, place, size, parameters.by_group, rstd)
    shift = _parameter(parameters.bias, 0, place, size, parameters.by_group, rstd)
    map_columns(y, (x,), (mean, scale, shift), _normalised, place, extent, TILE, rstd.dtype)


@jit
def _write_gradient(
    grad: tl.tuple,
    x: tl.tuple,
    d_x: tl.tuple,
    parameters: tl.tuple,
    statistics: tl.tuple,
    place: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    TILE: tl.tuple,
) -> None:
    """G and S are means over the group. They lack the weight if that is one for the whole group."""
    mean, rstd, grad_sum, grad_dot = statistics
    scale = rstd * _parameter(parameters.weight, 1, place, size, parameters.by_group, rstd)
    factor = scale if parameters.by_group else rstd
    constants = mean, scale, grad_sum * factor, grad_dot * factor * rstd
    map_columns(d_x, (grad, x), constants, _input_gradient, place, extent, TILE, rstd.dtype)


@jit
def column_forward(
    x: tl.tuple,
    y: tl.tuple,
    parameters: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    workspace: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    count: tl.tensor,
    TILE: tl.tuple,
    GROUPS: tl.tuple,
    SLOTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A group has `size` columns, or one if that is None, and `count` elements. GROUPS is a tile for a unit's."""
    COMPUTE: tl.constexpr = eps.dtype
    place = place_of(tl.program_id(0).to(INDEX), extent, TILE, True)
    if workspace is None:
        mean, squares = _group_moments(x, place, place.split, extent, size, TILE, GROUPS, COMPUTE)
    else:
        split, known = place.split, nothing_known(workspace, extent.splits * GROUPS.rows, SLOTS * GROUPS.rows)
        while split < extent.splits:
            first, second = _group_moments(x, place, split, extent, size, TILE, GROUPS, COMPUTE)
            split, known = exchange(workspace, known, place.unit, extent.splits, place.split, split, first, second)
        slot = tl.arange(0, SLOTS)[:, None]
        counts = tl.where(slot < extent.splits, rows_of(slot, extent, TILE.rows * len(TILE.subtiles)), 0).to(COMPUTE)
        if size is not None:
            counts *= size
        means, parts = _by_split(known[0], GROUPS.rows, COMPUTE), _by_split(known[1], GROUPS.rows, COMPUTE)
        mean, squares = merged(counts, count, means, 0, parts, 0)
    variance = divide(squares, count)
    rstd = inverse_deviation(variance, eps)
    group, live = _unit_groups(place, extent, size, GROUPS.rows)
    if place.split == 0:
        record(statistics, group, live, mean, variance, rstd)
    _write_result(x, y, parameters, _spread(mean, size, TILE), _spread(rstd, size, TILE), place, extent, size, TILE)


@jit
def column_backward(
    grad: tl.tuple,
    x: tl.tuple,
    d_x: tl.tuple,
    parameters: tl.tuple,
    saved: tl.tuple,
    gradients: tl.tuple,
    workspace: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    count: tl.tensor,
    TILE: tl.tuple,
    GROUPS: tl.tuple,
    SLOTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`gradients` are those of parameters by group, or else the partial sums of those by column."""
    COMPUTE: tl.constexpr = count.dtype
    place = place_of(tl.program_id(0).to(INDEX), extent, TILE, True)
    group, live = _unit_groups(place, extent, size, GROUPS.rows)
    mean = _spread(load_vector(saved.means, group, live, COMPUTE), size, TILE)
    rstd = _spread(load_vector(saved.rstds, group, live, COMPUTE), size, TILE)
    split, grad_sum, grad_dot = place.split, tl.zeros(group.shape, COMPUTE), tl.zeros(group.shape, COMPUTE)
    if workspace is not None:
        known = nothing_known(workspace, extent.splits * GROUPS.rows, SLOTS * GROUPS.rows)
    while split < extent.splits:
        first, second = _gradient_sums(grad, x, mean, rstd, place, split, extent, TILE)
        if not parameters.by_group:
            _store_pair(gradients, _own_partials(place, extent), first, second, place.present & (split == place.split))
            weight = _parameter(parameters.weight, 1, place, size, False, rstd)
            first, second = first * weight, second * weight
        grad_sum, grad_dot = _pooled(first, size, GROUPS), _pooled(second, size, GROUPS)
        if workspace is None:
            split = extent.splits
        else:
            split, known = exchange(workspace, known, place.unit, extent.splits, place.split, split, grad_sum, grad_dot)
    if workspace is not None:
        grad_sum = tl.sum(_by_split(known[0], GROUPS.rows, COMPUTE), 0, keep_dims=True)
        grad_dot = tl.sum(_by_split(known[1], GROUPS.rows, COMPUTE), 0, keep_dims=True)
    if parameters.by_group:
        _store_pair(gradients, group, grad_sum, grad_dot, live & (place.split == 0))
    if d_x is not None:
        means = _spread(divide(grad_sum, count), size, TILE), _spread(divide(grad_dot, count), size, TILE)
        _write_gradient(grad, x, d_x, parameters, (mean, rstd, means[0], means[1]), place, extent, size, TILE)


@jit
def column_partials(
    grad: tl.tuple,
    x: tl.tuple,
    saved: tl.tuple,
    partials: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """The two numbers of each column of each split. They are the forward's without `grad`."""
    COMPUTE: tl.constexpr = partials.first.dtype.element_ty
    place = place_of(tl.program_id(0).to(INDEX), extent, TILE, False)
    if grad is None:
        first, second = column_moments(x, place, place.split, extent, TILE, COMPUTE)
    else:
        group = _group_of(place, extent, size)
        mean = load_vector(saved.means, group, place.present, COMPUTE)
        rstd = load_vector(saved.rstds, group, place.present, COMPUTE)
        first, second = _gradient_sums(grad, x, mean, rstd, place, place.split, extent, TILE)
    _store_pair(partials, _own_partials(place, extent), first, second, place.present)


@jit
def _entries(partials: tl.tuple, group: tl.tensor, entry: tl.tensor, extent: tl.tuple, size: tl.tensor) -> tl.tuple:
    """The two numbers of these entries of each group, their splits and columns, and whether there are such."""
    if size is None:
        split, start, column = entry, group, group % extent.columns
    else:
        split, start = entry // size, group * size
        column = start % extent.columns + entry % size
    at = (start // extent.columns * extent.splits + split) * extent.columns + column
    held = (split < extent.splits) & (at >= 0)
    return tl.load(partials.first + at, held, 0), tl.load(partials.second + at, held, 0), split, column, held


@jit
def pool_partials(
    partials: tl.tuple,
    pooled: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    parameters: tl.tuple,
    gradients: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    TILE_ROWS: tl.constexpr,
    POOL: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """For each group, with `eps` the mean and rstd. Without, the means of G and S as `_write_gradient` takes them."""
    COMPUTE: tl.constexpr = count.dtype
    group = tl.program_id(0).to(INDEX) * POOL.rows + tl.arange(0, POOL.rows)[:, None]
    live, lane = group < groups, tl.arange(0, POOL.columns)[None, :].to(INDEX)
    entries, read = extent.splits * (1 if size is None else size), tl.minimum(group, groups - 1)
    firsts, seconds = tl.zeros((POOL.rows, POOL.columns), COMPUTE), tl.zeros((POOL.rows, POOL.columns), COMPUTE)
    if eps is None:
        for start in range(0, entries, POOL.columns):
            first, second, _, column, held = _entries(partials, read, start + lane, extent, size)
            if parameters.weight is not None and not parameters.by_group:
                weight = load_vector(parameters.weight, column + 0 * lane, held, COMPUTE)
                first, second = first * weight, second * weight
            firsts += first
            seconds += second
        total, dot = tl.sum(firsts, 1, keep_dims=True), tl.sum(seconds, 1, keep_dims=True)
        _store_pair(gradients, group, total, dot, live)
        _store_pair(pooled, group, divide(total, count), divide(dot, count), live)
    else:
        pivots, counts = _entries(partials, read, lane, extent, size)[0], tl.zeros(firsts.shape, COMPUTE)
        for start in range(0, entries, POOL.columns):
            means, squares, split, _, held = _entries(partials, read, start + lane, extent, size)
            rows = tl.where(held, rows_of(split, extent, TILE_ROWS), 0).to(COMPUTE)
            deviations = tl.where(held, means - pivots, 0)
            counts += rows
            firsts += rows * deviations
            seconds += squares + rows * deviations * deviations
        shifts = firsts / tl.maximum(counts, 1)
        mean, spread = merged(counts, count, pivots, shifts, seconds - firsts * shifts, 1)
        variance = divide(spread, count)
        rstd = inverse_deviation(variance, eps)
        record(statistics, group, live, mean, variance, rstd)
        _store_pair(pooled, group, mean, rstd, live)


@jit
def column_results(
    grad: tl.tuple,
    x: tl.tuple,
    out: tl.tuple,
    parameters: tl.tuple,
    saved: tl.tuple,
    eps: tl.tensor,
    pooled: tl.tuple,
    extent: tl.tuple,
    size: tl.tensor,
    TILE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """y, or with `grad` d_x. With `eps`, what is `saved` in place of rstd is the variance."""
    place = place_of((tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX), extent, TILE, False)
    group = _group_of(place, extent, size)
    mean = load_vector(saved.means, group, place.present, COMPUTE)
    rstd = load_vector(saved.rstds, group, place.present, COMPUTE)
    if eps is not None:
        rstd = inverse_deviation(rstd, eps)
    if grad is None:
        _write_result(x, out, parameters, mean, rstd, place, extent, size, TILE)
    else:
        grad_sum, grad_dot = tl.load(pooled.first + group, place.present), tl.load(pooled.second + group, place.present)
        _write_gradient(grad, x, out, parameters, (mean, rstd, grad_sum, grad_dot), place, extent, size, TILE)
