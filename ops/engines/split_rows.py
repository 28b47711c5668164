"""Statistics of a row too large for one program, found in one launch so that its second reading comes from cache.

The row is cut into *splits*, a program each. A program measures its split, posts two numbers to a *workspace* in
device memory, and waits for the other splits' numbers. Each word there is its own flag, so no ordering is needed.

No program depends on another being scheduled: after a bounded wait it measures a missing split itself. It runs the same
code to do so, which keeps the result's bits independent of timing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.dtypes import compute_type
from ..core.language import jit, tl
from ..core.plan import Device, Number, Plan, TargetFlag, Tensor, integer
from .pointwise import identity, map_elements

NOT_READY = -1
"""As a float, a NaN that arithmetic does not produce. The kernels spell it out: they cannot read a plain global."""


class Workspace(NamedTuple):
    words: Tensor
    """For each row, the first number of every split and then the second, as integers."""
    spin_limit: Number
    may_drop_volatile: TargetFlag = TargetFlag.MAY_DROP_VOLATILE


@jit
def nothing_known(workspace: tl.tuple, count: tl.tensor, SLOTS: tl.constexpr) -> tl.tuple:
    """The first `known` for `exchange`, where all splits together post `count` of each number."""
    words = tl.where(tl.arange(0, SLOTS) < count, -1, 0).to(workspace.words.dtype.element_ty)
    return words, words


@jit
def _post(pointer: tl.tensor, value: tl.tensor) -> None:
    """The first to post wins. A later one may have read a split that its owner was overwriting."""
    word = value.to(pointer.dtype.element_ty, bitcast=True)
    not_ready = tl.full(word.shape, -1, word.dtype)
    tl.atomic_cas(pointer, not_ready, tl.where(word == not_ready, not_ready - 1, word), sem="relaxed")


@jit
def exchange(
    workspace: tl.tuple,
    known: tl.tuple,
    row: tl.tensor,
    splits: tl.tensor,
    own: tl.tensor,
    split: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> tl.tuple:
    """Post a split's numbers. Returns the next split to measure, `splits` or more if none, and the words now known.

    `first` and `second` are scalars, or a row of them each.
    """
    firsts, seconds = known
    SLOTS: tl.constexpr = firsts.shape[0]
    UNCACHED: tl.constexpr = ".cv" if workspace.may_drop_volatile else ""
    slot = tl.arange(0, SLOTS)
    WIDTH: tl.constexpr = first.shape[1] if len(first.shape) > 0 else 1
    start, words = workspace.words + 2 * WIDTH * row * splits, WIDTH * splits
    own_words = split * WIDTH + tl.arange(0, WIDTH)[None, :] if len(first.shape) > 0 else split
    _post(start + own_words, first)
    _post(start + words + own_words, second)
    tl.debug_barrier()  # so that every thread sees those
    polls, missing = tl.where(split == own, workspace.spin_limit, 1), split
    while polls > 0:
        firsts = tl.load(start + slot, firsts == -1, firsts, cache_modifier=UNCACHED, volatile=True)
        seconds = tl.load(start + words + slot, seconds == -1, seconds, cache_modifier=UNCACHED, volatile=True)
        # Programs that give up together start on different splits.
        missing = tl.min(tl.where((firsts == -1) | (seconds == -1), (slot // WIDTH) ^ own, SLOTS)) ^ own
        polls = tl.where(missing < splits, polls - 1, 0)
    return missing, (firsts, seconds)


class SplitTile(NamedTuple):
    threads: int
    vectors: int
    """That a thread loads from a tensor in one step."""
    steps: int
    """In a split, unless that gives too many splits."""

    def slots(self, device: Device) -> int:
        """One for each thread. With fewer, each warp would read the workspace for itself, and they could disagree."""
        return max(device.warp_size, min(self.threads, device.max_threads))

    def most_splits(self, device: Device, rows: int) -> int:
        """No more than can run at once, or than the grid has room for."""
        return min(self.slots(device), 2 * device.multiprocessors, device.max_programs // rows or 1)


def spin_limit(device: Device) -> int:
    """Polls of the workspace, of about a microsecond each. The interpreter runs one program at a time."""
    return 1 if device.type == "cpu" else 128


def allocate_workspace(plan: Plan, x: Tensor, rows: int, splits: int) -> Workspace | None:
    """None if each row is a single split."""
    if splits == 1:
        return None
    words = plan.allocate(torch.int64 if compute_type(x.dtype) == torch.float64 else torch.int32, (2 * rows * splits,))
    map_elements(plan, identity, words, [integer(NOT_READY)], words.dtype)
    return Workspace(words, integer(spin_limit(plan.device)))
