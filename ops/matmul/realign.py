"""Copying a matrix of 2-byte elements between rows that start at any address, in whole vectors on both sides.

An aligned vector of the target lies across two aligned vectors of the source, and is shifted out of the pair. The
second of them is the next thread's first, so it comes from cache. The ends of a row go an element at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.addressing import cdiv
from ..core.language import jit, tl
from ..core.plan import Number, Plan, Tensor, integer


class Rows(NamedTuple):
    start: Tensor
    stride: Number
    height: Number
    width: Number


class Tile(NamedTuple):
    rows: int
    vectors: int
    threads: int


@jit
def _past_boundary(pointers: tl.tensor) -> tl.tensor:
    """The elements since the last address that is a multiple of 16."""
    return (pointers.to(tl.int64).to(tl.int32) >> 1) & 7


@jit
def _words(aligned: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """Pointers to both 64-bit halves of each vector of each row."""
    first = tl.multiple_of(aligned.to(tl.pointer_type(tl.uint64)), 16)
    return first[:, None, None] + (2 * vector[None, :, None] + tl.arange(0, 2)[None, None, :])


@jit
def _funnel(low: tl.tensor, high: tl.tensor, bits: tl.tensor) -> tl.tensor:
    # In two steps, because a shift by 64 is undefined.
    return (low >> bits) | ((high << 1) << (63 - bits))


@jit
def realign_rows(target: tl.tuple, source: tl.tuple, across: tl.tensor, TILE: tl.tuple) -> None:
    program = tl.program_id(0)
    row = program // across * TILE.rows + tl.arange(0, TILE.rows)
    vector = program % across * TILE.vectors + tl.arange(0, TILE.vectors)
    to, origin = target.start + row.to(tl.int64) * target.stride, source.start + row.to(tl.int64) * source.stride
    stored, loaded = (row < target.height)[:, None], (row < source.height)[:, None]

    # Starting a vector into the row, and stopping two before its end, keeps every load within it.
    head = 8 + (-_past_boundary(to) & 7)
    shift = _past_boundary(origin + head)
    inside = head[:, None] + 8 * vector[None, :] + 16 <= source.width
    words, mask = _words(origin + (head - shift), vector), (inside & loaded)[:, :, None]
    first, second = tl.split(tl.load(words, mask, 0))
    third, fourth = tl.split(tl.load(words + 2, mask, 0))
    far, bits = (shift >= 4)[:, None], (16 * (shift & 3)).to(tl.uint64)[:, None]
    low, middle, high = tl.where(far, second, first), tl.where(far, third, second), tl.where(far, fourth, third)
    shifted = tl.join(_funnel(low, middle, bits), _funnel(middle, high, bits))
    tl.store(_words(to + head, vector), shifted, (inside & stored)[:, :, None])

    if program % across == 0:
        lane = tl.arange(0, 32)[None, :]
        column = tl.where(lane < 16, lane, source.width - 32 + lane)
        within = (column >= 0) & (column < source.width)
        tl.store(to[:, None] + column, tl.load(origin[:, None] + column, within & loaded, 0), within & stored)
        padding = source.width + tl.arange(0, 8)[None, :]
        tl.store(to[:, None] + padding, 0, (padding < target.width) & stored)


def realign_tile(vectors: int) -> Tile:
    """Two vectors a thread, in runs as long as leave few threads idle at the end of a row."""
    run = 256 if vectors >= 1024 else 128 if vectors >= 96 else 32
    return Tile(256 // run, run, 128)


def realign(plan: Plan, target: Tensor, source: Tensor) -> None:
    """Both are row-major. The target may have more rows and up to 8 more columns, which become zeros."""
    vectors = max(1, source.shape[1] // 8 - 2)
    tile = realign_tile(vectors)
    across = cdiv(vectors, tile.vectors)
    plan.launch(
        realign_rows,
        cdiv(target.shape[0], tile.rows) * across,
        target=_rows(target),
        source=_rows(source),
        across=integer(across),
        TILE=tile,
        threads=tile.threads,
    )


def _rows(matrix: Tensor) -> Rows:
    # The kernel finds each row's alignment itself, so one compilation serves every dtype and address.
    start = Tensor(matrix.slot, torch.int16, matrix.shape, matrix.strides, False, matrix.byte_offset)
    return Rows(start, integer(matrix.strides[0]), integer(matrix.shape[0]), integer(matrix.shape[1]))
