"""Which block decides a call: the innermost open one of the thread, or else the default that `enable` set.

A thread's blocks are a list in PyTorch's thread-local state, which autograd shares with the threads that run a
backward pass. So the list is replaced, never changed.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._compat.torch_api import read_thread_state, write_thread_state
from .report import Outcome, Totals
from .selection import Selection

if TYPE_CHECKING:
    from .backend import Backend
    from .budget import Budget
    from .checking import Checker


@dataclass(slots=True, eq=False)
class Block:
    backend: Backend | None = None
    """None if the block turns the overrides off."""
    overloads: Selection = field(default_factory=Selection)
    strict: bool = False
    budget: Budget | None = None
    checker: Checker | None = None
    background: bool = False
    """PyTorch serves a call until its kernels are compiled."""
    closed: bool = False
    cpp_state: object = None
    """The C++ launcher's settings and counts. It reads this slot and `closed` from memory, without the GIL."""
    launcher: object = None
    """The Python launcher, if that serves the block."""
    counts: defaultdict[Outcome, int] = field(init=False)
    """Its counts."""
    unfused: defaultdict[Outcome, int] = field(default_factory=lambda: defaultdict(int))
    """What no launcher counts: a fused module's calls of its original forward, and the runs of compiled graphs."""
    tallies: list[Totals] = field(default_factory=list)
    """What reads the counts of each launcher that has served it."""


_default = Block()


def current() -> Block:
    blocks = read_thread_state()
    if blocks:
        for block in blocks:
            # A block can be closed from another thread, which cannot reach this list.
            if not block.closed:
                return block
    return _default


def default() -> Block:
    return _default


def is_default(block: Block) -> bool:
    return block is _default


def push(block: Block) -> None:
    write_thread_state([block, *_open_blocks()])


def close(block: Block) -> None:
    block.closed = True
    write_thread_state(_open_blocks())


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    push(block := Block())
    try:
        yield
    finally:
        close(block)


def swap_default(block: Block) -> Block:
    global _default
    previous, _default = _default, block
    return previous


def _open_blocks() -> list[Block]:
    return [block for block in read_thread_state() or () if not block.closed]
