"""The window engine: each output element combines a few *taps*, elements of the source near its own position.

Gradients are gathers too, so nothing takes an atomic or a zero fill. An op gives two bodies. For each dimension that it
resamples, a tap function says where the taps of a position lie. A `Combiner` folds their values into the results.

A thread takes one *cell*: a short vector along the output's fastest dimension. It repeats that cell in several *chunks*
of the slowest dimension, which share the index arithmetic. Cells are numbered in the output's memory order, so one
kernel serves contiguous and channels_last tensors, and no image is too small for a tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import cdiv, index_type, power_of_two
from ..core.dtypes import compute_type, convert, divide
from ..core.example import MainInput
from ..core.language import jit, tl
from ..core.plan import (
    VECTOR_BYTES,
    Device,
    Number,
    Plan,
    ScalarArgument,
    Tensor,
    Unsupported,
    cached,
    contiguous_strides,
    integer,
)
from ..core.strides import lies_as
from .pointwise import identity, map_elements


class Window(NamedTuple):
    """How one dimension is resampled.

    `tap(position, j, parameters)` returns `(first, step, count, weight)`: the position has `count` taps, of which
    number `j` lies at `first + step`. A `step` that does not depend on the position becomes part of the instruction.
    """

    tap: Any
    parameters: tuple[Any, ...]
    taps: int
    """No position has more."""
    full: bool = False
    """And none has fewer."""
    phases: int = 1
    """So many neighbouring positions have the same taps and differ only in their weights, so they share the loads."""
    uneven: bool = False
    """Most positions have a single tap."""
    costly: bool = False
    """Rather than repeat this much arithmetic for a vector of positions, Triton would pass it through shared memory."""


class Combiner(NamedTuple):
    """A fold over the taps, in row-major order. A *place* is a row-major index over the resampled dimensions."""

    start: Any
    """From (zeros, the first tap's place) to the state, a tuple."""
    add: Any
    """From (state, a value of each source, weight, the tap's place, the output's place) to the next state."""
    finish: Any
    """From (state, the first tap's weight) to a value for each output."""
    additive: bool = False
    """The state is one sum, so threads may share a window."""


class Axis(NamedTuple):
    """A dimension, as the kernel sees it. One that is not resampled has `unrolled` 0."""

    size: Number
    cells: tuple[Number, ...]
    out_stride: Number | int
    source_stride: Number | int
    inner_phases: int
    """The product of the phases of the faster dimensions."""
    source_size: Number | int = 0
    tap: Any = 0
    parameters: tuple[Any, ...] | int = 0
    unrolled: int = 0
    looped: bool = False
    masked: bool = False
    phases: int = 1


class Tile(NamedTuple):
    vector: int
    chunks: int
    threads: int
    lanes: int = 1
    """Threads that share the taps of one position along the fastest dimension."""


@jit
def _quotient(index: tl.tensor, cells: tl.tuple) -> tl.tensor:
    if index.dtype == tl.int64:
        quotient = index // cells[0]
    else:
        product = index.to(tl.uint32).to(tl.uint64) * cells[1].to(tl.uint32).to(tl.uint64)
        quotient = (product >> cells[2].to(tl.uint64)).to(tl.int32)
    return quotient


@jit
def _fold(
    state: tl.tuple,
    path: tl.tuple,
    cell: tl.tuple,
    axes: tl.tuple,
    COMBINER: tl.tuple,
    LANES: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tuple:
    """Add the taps along the axes from `AXIS` on. `path` sums up the taps chosen along those before it."""
    if len(axes) == AXIS:
        offset, shift, mask, weight, place = path
        sources, fill, _, _, own = cell
        values = [tl.load(source + offset + shift, mask, fill) for source in sources]
        state = COMBINER.add(state, values, weight, place, own)
    elif axes[AXIS].unrolled == 0:
        state = _fold(state, path, cell, axes, COMBINER, LANES, AXIS + 1)
    elif axes[AXIS].looped:
        WIDTH: tl.constexpr = LANES if len(axes) == AXIS + 1 else 1
        count = axes[AXIS].tap(cell[2][AXIS], 0, axes[AXIS].parameters)[2]
        for base in range(0, tl.max(count.to(tl.int32)), axes[AXIS].unrolled * WIDTH):
            for j in tl.static_range(axes[AXIS].unrolled):
                lane = base + j * WIDTH + tl.arange(0, WIDTH)[None, :]
                state = _fold(state, _follow(path, cell, axes[AXIS], lane, AXIS), cell, axes, COMBINER, LANES, AXIS + 1)
    else:
        for j in tl.static_range(axes[AXIS].unrolled):
            state = _fold(state, _follow(path, cell, axes[AXIS], j, AXIS), cell, axes, COMBINER, LANES, AXIS + 1)
    return state


@jit
def _follow(path: tl.tuple, cell: tl.tuple, axis: tl.tuple, j: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    offset, shift, mask, weight, place = path
    first, step, count, factor = axis.tap(cell[2][AXIS], j, axis.parameters)
    if axis.phases > 1:
        factor = axis.tap(cell[3][AXIS], j, axis.parameters)[3]
    first, step = first.to(offset.dtype), tl.cast(step, offset.dtype)
    return (
        offset + shift + first * axis.source_stride,
        step * axis.source_stride,
        mask & (j < count) if axis.masked else mask,
        weight * factor,
        place * axis.source_size + first + step,
    )


@jit
def _combine(
    sources: tl.tuple,
    fill: tl.tensor,
    starts: tl.tuple,
    zeros: tl.tensor,
    axes: tl.tuple,
    COMBINER: tl.tuple,
    LANES: tl.constexpr,
    PHASE: tl.constexpr,
) -> tl.tuple:
    """One phase's offsets in the output, their mask, and the results."""
    zero, true = tl.full((1, 1), 0, starts[0].dtype), tl.full((1, 1), 1, tl.int1)
    base, target, own, inside = zero, zero, zero, true
    reads, positions = (), ()  # type: Any, Any
    for i in tl.static_range(len(axes)):
        position = starts[i] + PHASE // axes[i].inner_phases % axes[i].phases
        if i == 0 or axes[i].phases > 1:
            inside &= position < axes[i].size
        # Cells past the end read the last one again, which spares each load a mask.
        read = tl.minimum(starts[i], axes[i].size - 1) if i == 0 else starts[i]
        if axes[i].unrolled == 0:
            base += read * axes[i].source_stride
        else:
            own = own * axes[i].size + position
        target += position * axes[i].out_stride
        reads, positions = reads + (read,), positions + (position,)
    cell = [source + base for source in sources], fill, reads, positions, own
    path = zero, zero, true, tl.full((1, 1), 1, zeros.dtype), zero
    first = path
    for i in tl.static_range(len(axes)):
        if axes[i].unrolled > 0:
            first = _follow(first, cell, axes[i], 0, i)
    state = _fold(COMBINER.start(zeros, first[4]), path, cell, axes, COMBINER, LANES, 0)
    if LANES > 1:
        state = (tl.sum(state[0], 1, keep_dims=True),)
    return target, inside, COMBINER.finish(state, first[3])


@jit
def window_gather(
    outs: tl.tuple,
    sources: tl.tuple,
    fill: tl.tensor,
    axes: tl.tuple,
    TILE: tl.tuple,
    COMBINER: tl.tuple,
    FILLED: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """The tile is [chunks * cells, vector or lanes].

    A thread's rows hold the same cell, so the compiler shares their arithmetic. With the chunks on an axis of their
    own, some versions of Triton would spread a warp over them.
    """
    CELLS: tl.constexpr = TILE.threads // TILE.lanes
    row = tl.arange(0, TILE.chunks * CELLS)[:, None]
    index = tl.program_id(0).to(INDEX) * CELLS + row % CELLS
    absent = convert(fill, sources[0].dtype.element_ty) if FILLED else tl.full((), 0, tl.float32)
    starts = ()  # type: Any
    for i in tl.static_range(len(axes) - 1, -1, -1):
        if i == 0:
            start = index + row // CELLS * axes[i].cells[0]
        else:
            rest = _quotient(index, axes[i].cells)
            start, index = index - rest * axes[i].cells[0], rest
        if i == len(axes) - 1:
            start = start * TILE.vector + tl.arange(0, TILE.vector)[None, :]
        starts = (start * axes[i].phases,) + starts
    zeros = tl.full((TILE.chunks * CELLS, TILE.vector * TILE.lanes), 0, COMPUTE)
    # The compiler merges the phases' equal loads as long as no store lies between them.
    phases = ()  # type: Any
    for phase in tl.static_range(axes[0].phases * axes[0].inner_phases):
        phases += (_combine(sources, absent, starts, zeros, axes, COMBINER, TILE.lanes, phase),)
    for phase in tl.static_range(len(phases)):
        target, inside, results = phases[phase]
        for i in tl.static_range(len(outs)):
            tl.store(outs[i] + target, convert(results[i], outs[i].dtype.element_ty), inside)


@jit
def from_zero(zeros: tl.tensor, place: tl.tensor) -> tl.tuple:
    return (zeros,)


@jit
def as_it_is(state: tl.tuple, weight: tl.tensor) -> tl.tuple:
    return state


@jit
def _take(state: tl.tuple, values: tl.tuple, weight: tl.tensor, place: tl.tensor, own: tl.tensor) -> tl.tuple:
    return (values[0],)


@jit
def _add(state: tl.tuple, values: tl.tuple, weight: tl.tensor, place: tl.tensor, own: tl.tensor) -> tl.tuple:
    return (state[0] + values[0].to(state[0].dtype),)


@jit
def _add_weighted(state: tl.tuple, values: tl.tuple, weight: tl.tensor, place: tl.tensor, own: tl.tensor) -> tl.tuple:
    return (state[0] + weight * values[0].to(state[0].dtype),)


@jit
def _divided(state: tl.tuple, weight: tl.tensor) -> tl.tuple:
    return (divide(state[0], weight),)


TAKE = Combiner(from_zero, _take, as_it_is)
"""The only tap, bit for bit."""
WEIGHTED_SUM = Combiner(from_zero, _add_weighted, as_it_is, additive=True)
AVERAGE = Combiner(from_zero, _add, _divided, additive=True)
"""The weights, the same for every tap of a position, divide the sum."""

MAX_UNROLLED = 25
"""Taps without a loop. More would keep more loads in flight, but spill and compile slowly."""


class Work(NamedTuple):
    """What the tile depends on."""

    itemsizes: tuple[int, ...]
    """Of the sources."""
    taps: int
    """Those that are unrolled."""
    along_channels: bool
    """The fastest dimension is not resampled, so a vector is one load."""
    spacing: int
    """Whole source elements for each output element, along the fastest resampled dimension."""
    shared: bool
    """Threads may share a window."""
    latency_bound: bool
    """Long loops, and too few outputs to fill the device."""


@cached
def window_tile(work: Work) -> Tile:
    """More chunks share more arithmetic and keep more loads in flight, but leave registers for fewer threads."""
    narrowest, loads = min(work.itemsizes), work.taps * len(work.itemsizes)
    if work.shared:
        return Tile(1, 1 if work.latency_bound else 4, 128, 8 if work.spacing < 64 else 32)
    if work.latency_bound:
        return Tile(1, 1, 64)
    if work.along_channels:
        # Two loads of int64 indices in a thread conflict in the cache, but halve the index arithmetic.
        vector = max(VECTOR_BYTES // max(work.itemsizes), 8 // narrowest if work.taps <= 9 else 1)
        return Tile(vector, 4 if loads <= 2 else 2 if loads <= 4 else 1, 128)
    # Wider stores spread a warp's scalar loads over more cache lines, which pays only where there are few of those.
    if loads <= 4 and not work.spacing:
        return Tile(min(4, VECTOR_BYTES // narrowest), 4, 128)
    return Tile(max(1, 4 // narrowest) if loads <= 2 else 1, 4, 128)


def with_rank(x: MainInput, rank: int) -> MainInput:
    """For an op's example: leading dimensions are added or merged."""
    shape = (1,) * rank + x.shape
    return MainInput((math.prod(shape[: 1 - rank]), *shape[1 - rank :]), x.dtype)


def require_floats(plan: Plan, dtype: torch.dtype) -> None:
    plan.device.require_dtypes(dtype)
    if not dtype.is_floating_point:
        raise Unsupported("unsupported dtype")


def gather_windows(
    plan: Plan,
    combiner: Combiner,
    outs: Sequence[Tensor],
    sources: Sequence[Tensor],
    windows: Sequence[Window | None],
    fill: Number | ScalarArgument | None = None,
) -> None:
    """Launch the gather. `windows` are for the last dimensions, with None for one that is not resampled.

    The `outs` are dense and lie alike, and the `sources` have one shape. A tap that is absent reads as `fill`, or 0.
    """
    out = outs[0]
    if not any(windows):
        return map_elements(plan, identity, out, sources, out.dtype)
    windows = [None] * (len(out.shape) - len(windows)) + list(windows)
    order = [dim for dim, size in enumerate(out.shape) if size > 1 or windows[dim]]
    order.sort(key=out.strides.__getitem__, reverse=True)
    sources = _lying_alike(plan, sources, order)
    source = sources[0]

    dims: list[_Dim] = []
    for dim in order:
        size, stride, window = out.shape[dim], source.strides[dim], windows[dim]
        if dims and not window and not dims[-1].window and dims[-1].source_stride == size * stride:
            size *= dims.pop().size
        dims.append(_Dim(size, out.strides[dim], stride, source.shape[dim], window))

    tile, loops = _tiling(plan.device, combiner, dims, sources, out.numel)
    axes, cells, last = [], 1, len(dims) - 1
    phases = math.prod([window.phases for window in windows if window])
    for i, (size, out_stride, stride, source_size, window) in enumerate(dims):
        vector = tile.vector if i == last else 1
        count = cdiv(size, vector * (tile.chunks if i == 0 else 1) * (window.phases if window else 1))
        cells *= count
        phases //= window.phases if window else 1
        axis = (
            integer(size, vector),
            _divisor(count) if i else (integer(count),),
            1 if i == last else integer(out_stride, tile.vector),
            1 if i == last and stride == 1 else integer(stride, 1 if dims[last].window else tile.vector),
            phases,
        )
        if window:
            unrolled, looped = loops[i]
            masked = looped or not window.full
            axes.append(
                Axis(
                    *axis, integer(source_size), window.tap, window.parameters, unrolled, looped, masked, window.phases
                )
            )
        else:
            axes.append(Axis(*axis))
    plan.launch(
        window_gather,
        cdiv(cells, tile.threads // tile.lanes),
        outs=tuple(outs),
        sources=tuple(sources),
        fill=fill or integer(0),
        axes=tuple(axes),
        TILE=tile,
        COMBINER=combiner,
        FILLED=fill is not None,
        COMPUTE=compute_type(out.dtype) if out.dtype.is_floating_point else torch.float32,
        INDEX=index_type(out, source),
        threads=tile.threads,
    )


class _Dim(NamedTuple):
    size: int
    out_stride: int
    source_stride: int
    source_size: int
    window: Window | None


def _tiling(
    device: Device, combiner: Combiner, dims: list[_Dim], sources: Sequence[Tensor], outputs: int
) -> tuple[Tile, dict[int, tuple[int, bool]]]:
    """The tile, and for each resampled dimension the taps that are unrolled and whether a loop repeats them."""
    fastest, unrolled, looped = dims[-1], 1, False
    loops: dict[int, tuple[int, bool]] = {}
    spacing = next(dim.source_size // dim.size for dim in reversed(dims) if dim.window)
    # From this spacing on, a warp along positions would touch a new sector in nearly every lane.
    shared = bool(combiner.additive and fastest.window and min(spacing, fastest.window.taps) >= 6)
    for i in range(len(dims) - 1, -1, -1):
        if window := dims[i].window:
            limit = 3 if window.uneven else MAX_UNROLLED
            if shared and not loops:
                loops[i] = 1 if window.taps <= 8 else 2, True
            elif window.taps == 1 or (not looped and window.taps <= 8 and unrolled * window.taps <= limit):
                loops[i] = window.taps, False
            else:
                loops[i] = 1 if window.uneven or unrolled > 3 else min(4, window.taps), True
            unrolled *= loops[i][0]
            looped |= loops[i][1]
    itemsizes = tuple([source.dtype.itemsize for source in sources])
    latency_bound = looped and outputs < 2048 * device.multiprocessors
    tile = window_tile(Work(itemsizes, unrolled, not fastest.window, spacing, shared, latency_bound))
    scalar = fastest.window and any([dim.window.costly for dim in dims if dim.window])
    vector = 1 if scalar else math.gcd(tile.vector, fastest.size)
    if vector < tile.vector and not fastest.window:
        tile = tile._replace(chunks=min(8, tile.chunks * tile.vector // vector))
    chunks, cells = min(tile.chunks, power_of_two(dims[0].size)), outputs // dims[0].size // vector or 1
    chunks = device.coarsened(
        chunks, vector * tile.threads, lambda side: cdiv(cdiv(dims[0].size, side) * cells * tile.lanes, tile.threads)
    )
    return Tile(vector, chunks, min(tile.threads, device.max_threads), tile.lanes), loops


def _lying_alike(plan: Plan, sources: Sequence[Tensor], order: list[int]) -> Sequence[Tensor]:
    """The sources with one set of strides, fastest where the output is. A copy costs less than strided taps do."""
    first = sources[0]
    steps = [first.strides[dim] for dim in order if first.shape[dim] > 1 and first.strides[dim]]
    if (not steps or steps[-1] == min(steps)) and all([lies_as(other, first.strides) for other in sources[1:]]):
        return sources
    packed = dict(zip(order, contiguous_strides(tuple([first.shape[dim] for dim in order])), strict=True))
    strides = [packed.get(dim, 1) for dim in range(len(first.shape))]
    copies = [
        source if lies_as(source, strides) else plan.allocate(source.dtype, source.shape, strides) for source in sources
    ]
    for copy, source in zip(copies, sources, strict=True):
        if copy is not source:
            map_elements(plan, identity, copy, [source], source.dtype)
    return copies


@cached
def _divisor(count: int) -> tuple[Number, Number, Number]:
    """With a multiplier and a shift that divide any 31-bit index by it, in 2 instructions where a division takes 20."""
    shift = 31 + (count - 1).bit_length()
    return integer(count), integer(cdiv(1 << shift, count) - 2**32), integer(shift)
