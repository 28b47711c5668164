"""The reduction engine: a combiner (see combiners.py) over any dimensions of any strided tensor, without a copy.

The dimensions are sorted by stride and merged into a *kept* and a *reduced* axis. A program adds up 2-D tiles for a
block of the kept axis. When those blocks are too few to fill the device, the reduced axis is split among programs,
and a second launch merges their partial states in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import Dims, cdiv, index_type, locate, merge, offsets, operand, peel
from ..core.dtypes import HALVES, compute_type, convert, divide
from ..core.language import jit, tl
from ..core.plan import Decline, Plan, Tensor, cached, integer, real, require
from .combiners import SUM, Combiner, first, whole_state
from .reduction_tiles import Tile, count_of, first_tile, merging_tile, reduced_is_fastest, run_of, second_tile, subtiled

MAX_CHAIN = 32
"""Additions in sequence, beyond which rounding shows in an fp32 or fp64 result."""


class ReductionLayout(NamedTuple):
    """A tile as the kernel takes it. The splits come at run time instead, so that changing them compiles nothing."""

    kept: int
    reduced: int
    subtiles: tuple[int, ...]
    peel: int
    """Above 1 the reduced axis is contiguous, and is read in aligned vectors of that many elements."""
    stages: int


@cached
def _layout(kept: int, reduced: int, subtiles: int, peeled: int, stages: int) -> ReductionLayout:
    return ReductionLayout(kept, reduced, tuple(range(subtiles)), peeled, stages)


@jit
def _load(source: tl.tuple, start: tl.tensor, column: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.load(source[0] + (start + locate(column, source[2])), mask, other)


@jit
def _load_all(sources: tl.tuple, starts: tl.tuple, column: tl.tensor, mask: tl.tensor, others: tl.tuple) -> tl.tuple:
    loaded = ()  # type: tl.tuple
    for i in tl.static_range(len(sources)):
        loaded = loaded + (_load(sources[i], starts[i], column, mask, others[i]),)
    return loaded


@jit
def _term(loaded: tl.tuple, parameters: tl.tuple, COMBINER: tl.tuple, CAST: tl.constexpr, TYPES: tl.tuple) -> tl.tensor:
    return COMBINER.term([convert(convert(value, CAST), TYPES[0]) for value in loaded], parameters)


@jit
def _together(one: tl.tuple, other: tl.tuple, COMBINER: tl.tuple) -> tl.tuple:
    """Two states merged lane by lane. A state of one part is itself a term."""
    if len(one) == 1:
        return COMBINER.add(one, other, (tl.full((1, 1), True, tl.int1),), None)
    else:
        pairs = ()  # type: tl.tuple
        for i in tl.static_range(len(one)):
            pairs = pairs + (tl.join(one[i], other[i]),)
        return [tl.split(tl.broadcast_to(part, pairs[0].shape))[0] for part in COMBINER.merge(pairs, 2)]


@jit
def reduce_tiles(
    sources: tl.tuple,
    outputs: tl.tuple,
    kept: tl.tensor,
    reduced: tl.tensor,
    splits: tl.tensor,
    parameters: tl.tuple,
    TILE: tl.tuple,
    COMBINER: tl.tuple,
    CAST: tl.constexpr,
    TYPES: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """Without a CAST, the sources are the parts of partial states."""
    KEPT: tl.constexpr = TILE.kept
    REDUCED: tl.constexpr = TILE.reduced
    STEP: tl.constexpr = REDUCED * len(TILE.subtiles)
    PEEL: tl.constexpr = TILE.peel
    blocks = tl.cdiv(kept, KEPT)
    split = tl.program_id(0).to(INDEX) // blocks
    row = tl.program_id(0).to(INDEX) % blocks * KEPT + tl.arange(0, KEPT)[:, None]
    starts, zeros = [locate(row, source[1]) for source in sources], [0 for _ in sources]
    head, length = 0, reduced
    if PEEL > 1:
        head, length, remainder, in_remainder = peel(starts[0], reduced, PEEL)
        in_remainder &= row < tl.where(split == 0, kept, 0)
        remainder_values = _load_all(sources, starts, remainder, in_remainder, zeros)
        starts = [(start + PEEL - 1) // PEEL * PEEL for start in starts]

    empty = COMBINER.start((KEPT, REDUCED), TYPES)
    state, lanes = empty, [i * REDUCED + tl.arange(0, REDUCED)[None, :] for i in TILE.subtiles]
    for begin in tl.range(split * STEP, reduced, splits.to(INDEX) * STEP, num_stages=TILE.stages):
        columns = [begin + i * REDUCED + tl.arange(0, REDUCED)[None, :] for i in TILE.subtiles]
        if CAST is None:
            partial = _load_all(sources, starts, columns[0], (row < kept) & (columns[0] < length), empty)
            state = _together(state, partial, COMBINER)
        else:
            loaded = [_load_all(sources, starts, column, (row < kept) & (column < length), zeros) for column in columns]
            terms = [_term(values, parameters, COMBINER, CAST, TYPES) for values in loaded]
            # Spelt unlike the loads' masks, or prefetching would carry those along, a register for each element.
            masks = [lane < length - begin for lane in lanes]
            state = COMBINER.add(state, terms, masks, [lane + (head + begin) for lane in lanes])

    state = COMBINER.merge(state, 1)
    if PEEL > 1:
        term = _term(remainder_values, parameters, COMBINER, CAST, TYPES)
        rest = COMBINER.add(COMBINER.start((KEPT, 2 * PEEL), TYPES), (term,), (in_remainder,), (remainder,))
        state = _together(state, COMBINER.merge(rest, 1), COMBINER)
    results = COMBINER.finish(state, parameters)
    for i in tl.static_range(len(outputs)):
        pointers = outputs[i][0] + (split * kept + offsets(outputs[i], (row,)))
        tl.store(pointers, convert(results[i], outputs[i][0].dtype.element_ty), row < kept)


class Reduction(NamedTuple):
    combiner: Combiner
    cast: torch.dtype
    """What the elements are rounded to first."""
    types: tuple[torch.dtype, ...]
    """Of the state's parts. Terms are computed in the first."""
    chain: int = 0
    """The most steps that a program should take, if rounding errors grow with them."""
    parameters: Any = None
    """A kernel argument for the combiner's `term` and `finish`."""
    positional: bool = False
    """Whether the combiner reads positions, which count the reduced elements in row-major order."""


def chain_for(result: torch.dtype) -> int:
    """The `chain` of a sum."""
    return MAX_CHAIN * (256 if result in HALVES else result.is_floating_point)


class Axes(NamedTuple):
    """The dimensions of a tensor that a call reduces, and what is left."""

    dims: Collection[int]
    shape: tuple[int, ...]
    length: int
    """Elements that go into each result."""


def axes_of(x: Tensor, dims: Sequence[int] | None, keepdim: bool, none_if_empty: bool = False) -> Axes:
    """No `dims` means all of them, as does an empty list in most ops."""
    rank = max(1, len(x.shape))
    chosen = {dim % rank for dim in dims or ()} if dims or (none_if_empty and dims is not None) else range(rank)
    require(rank <= 64 and (not dims or (len(chosen) == len(dims) and -rank <= min(dims) and max(dims) < rank)))
    shape = [1 if dim in chosen else size for dim, size in enumerate(x.shape) if keepdim or dim not in chosen]
    return Axes(chosen, tuple(shape), x.numel // math.prod(shape))


@jit
def _mean(state: tl.tuple, count: tl.tensor) -> tl.tuple:
    return (divide(state[0], count),)


_MEAN = SUM._replace(finish=_mean)


def reduce_dims(
    plan: Plan,
    x: Tensor,
    dims: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype,
    *,
    mean: bool = False,
    round_first: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Plan an ATen sum or mean of `x.to(dtype)`. No `dims` means all of them.

    Without `round_first`, only the result is rounded to half precision. A given `out` is contiguous.
    """
    axes = axes_of(x, dims, keepdim)
    out = out or plan.allocate(dtype, axes.shape)
    total = compute_type(out.dtype) if out.dtype.is_floating_point else torch.int64
    cast, count = dtype if round_first else compute_type(dtype), real(axes.length, total) if mean else None
    reduction = Reduction(_MEAN if mean else SUM, cast, (total,), chain_for(out.dtype), count)
    reduce_into(plan, reduction, [x], axes.dims, [out])
    return out


def reduce(plan: Plan, reduction: Reduction, x: Tensor, axes: Axes, *dtypes: torch.dtype) -> tuple[Tensor, ...]:
    """Allocates and returns an output of each dtype."""
    outputs = tuple([plan.allocate(dtype, axes.shape) for dtype in dtypes])
    reduce_into(plan, reduction, [x], axes.dims, outputs)
    return outputs


class _Matrix(NamedTuple):
    tensor: Tensor
    kept: Dims
    reduced: Dims


def reduce_into(
    plan: Plan, reduction: Reduction, sources: Sequence[Tensor], dims: Collection[int], outputs: Sequence[Tensor]
) -> None:
    """The sources have one shape, and the first decides the order of reading. The outputs are contiguous."""
    x, combiner, types = sources[0], reduction.combiner, reduction.types
    matrices, placed = _as_matrices(sources, dims, reduction.positional)
    _, kept, reduced = matrices[0]
    rows, state_bytes = count_of(kept), sum([dtype.itemsize for dtype in types])
    fold = 1 if reduction.positional or len(sources) > 1 else _fold(x, kept, reduced, max(8, state_bytes))
    if fold > 1:
        kept, reduced = ((rows * fold, 1),), merge([(run_of(reduced) // fold, rows * fold), *reduced[1:]])
        matrices = [_Matrix(x, kept, reduced)]
    heuristic = first_tile if combiner.merge is SUM.merge else subtiled
    tile = heuristic(plan.device, kept, reduced, x.dtype.itemsize)
    across = plan.device.coarsened(tile.kept, tile.reduced * tile.subtiles, lambda side: cdiv(rows * fold, side))
    tile = tile._replace(kept=across)
    if len(sources) > 1 and len(sources) * tile.stages * 2**14 > plan.device.shared_bytes:
        tile = tile._replace(stages=1)  # each stage holds a tile of each source
    splits = tile.splits
    if chain := reduction.chain:
        splits = max(splits, cdiv(count_of(reduced), tile.reduced * tile.subtiles * chain))
    if splits > 1:
        splits = max(1, min(splits, scratch_limit(x) // (rows * fold * state_bytes)))
    cast, parameters = reduction.cast, reduction.parameters
    if splits * fold == 1:
        _launch(plan, matrices, outputs, placed, tile, 1, combiner, cast, types, parameters)
        return
    partials = [plan.allocate(dtype, (splits * fold, rows)) for dtype in types]
    adding, merging = _halves(combiner)
    for_terms = None if combiner.term is first else parameters
    _launch(plan, matrices, partials, ((rows * fold, 1),), tile, splits, adding, cast, types, for_terms)
    matrices = [_Matrix(partial, merge([(rows, 1)]), ((splits * fold, rows),)) for partial in partials]
    tile = (second_tile if combiner.merge is SUM.merge else merging_tile)(plan.device, rows, splits * fold)
    _launch(plan, matrices, outputs, placed, tile, 1, merging, None, types, parameters)


@cached
def _halves(combiner: Combiner) -> tuple[Combiner, Combiner]:
    """For the first launch and the second. Each leaves out what it does not call, so that ops share kernels."""
    return combiner._replace(finish=whole_state), combiner._replace(term=None)


def _as_matrices(sources: Sequence[Tensor], dims: Collection[int], positional: bool) -> tuple[list[_Matrix], Dims]:
    """Also gives each kept element's offset in an output."""
    x, kept, reduced, step = sources[0], [], [], 1
    for dim in range(len(x.shape) - 1, -1, -1):
        # Expanded dimensions sort last: they say nothing about which axis is fast.
        if (size := x.shape[dim]) > 1 and dim in dims:
            reduced.append((x.strides[dim] or math.inf, size, dim))
        elif size > 1:
            kept.append((x.strides[dim] or math.inf, size, step, dim))
            step *= size
    kept.sort()
    if not positional:
        reduced.sort()
    elif x.numel > 2**18 and reduced and reduced[0] != min(reduced):
        raise Decline("native is faster")  # it copies into row-major order, where this would read across the grain
    matrices = [
        _Matrix(
            source,
            merge([(size, source.strides[dim]) for _, size, _, dim in kept]),
            merge([(size, source.strides[dim]) for _, size, dim in reduced]),
        )
        for source in sources
    ]
    return matrices, merge([(size, out_stride) for _, size, out_stride, _ in kept])


def _fold(x: Tensor, kept: Dims, reduced: Dims, state_bytes: int) -> int:
    """How many rows of a matrix to read as one, so that column sums of an odd width get vector loads."""
    if len(kept) != 1 or not reduced or x.numel < 2**20:
        return 1
    (width, column_stride), (height, row_stride) = kept[0], reduced[0]
    if column_stride != 1 or row_stride != width or width % x.vector == 0:
        return 1
    fold = x.vector // math.gcd(width, x.vector)
    small = width * fold * state_bytes <= scratch_limit(x)
    return fold if small and height % fold == 0 and height >= 64 * fold else 1


def _launch(
    plan: Plan,
    matrices: Sequence[_Matrix],
    outputs: Sequence[Tensor],
    placed: Dims,
    tile: Tile,
    splits: int,
    combiner: Combiner,
    cast: torch.dtype | None,
    types: tuple[torch.dtype, ...],
    parameters: Any,
) -> None:
    """`splits` replaces the tile's own, since accuracy may need more and scratch memory allow fewer."""
    x, kept, reduced = matrices[0]
    rows, length, vector = count_of(kept), count_of(reduced), x.vector
    along_reduced = reduced_is_fastest(kept, reduced)
    contiguous = along_reduced and x.aligned and reduced == ((length, 1),)
    peeled = contiguous and length >= 16 * vector and x.slot < plan.inputs and len(matrices) == 1
    # A whole tensor is always peeled, so that its length does not choose the kernel.
    if peeled and kept:
        peeled = length % vector > 0 or any([stride % vector for _, stride in kept])
    plan.launch(
        reduce_tiles,
        cdiv(rows, tile.kept) * splits,
        sources=tuple([operand(*matrix) for matrix in matrices]),
        outputs=tuple([operand(out, placed) for out in outputs]),
        kept=integer(rows, 1 if along_reduced else vector),
        reduced=integer(length, vector if along_reduced and not peeled and (kept or not contiguous) else 1),
        splits=integer(splits),
        parameters=parameters,
        TILE=_layout(tile.kept, tile.reduced, tile.subtiles, vector if peeled else 1, tile.stages),
        COMBINER=combiner,
        CAST=cast,
        TYPES=types,
        INDEX=index_type(*[matrix.tensor for matrix in matrices]),
        threads=tile.threads,
    )


def scratch_limit(x: Tensor) -> int:
    """Bytes that an op on `x` may take for partial results."""
    return max(15 * 10**6, x.numel * x.dtype.itemsize // 22)
