"""Turning the overrides on and off."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch

from .._base.errors import StrictError, warn_once
from .._compat.torch_api import decorate_with_context, hide_from_dynamo
from .._runtime import blocks
from .._runtime.backend import Unavailable, choose_backend, device_type
from .._runtime.blocks import Block
from .._runtime.budget import Budget
from .._runtime.checking import Checker
from .._runtime.report import Outcome, Report, Totals
from .._runtime.selection import Names, Selection, select
from . import registration

F = TypeVar("F", bound=Callable[..., Any])


class _Options(NamedTuple):
    enabled: bool
    overloads: Selection
    device: str | None
    strict: bool
    check: bool
    background: bool = False  # a stored block may lack it


def _open(options: _Options) -> tuple[Block, Report]:
    if not options.enabled:
        return Block(), Report()
    try:
        backend = choose_backend(options.device)
    except Unavailable as cause:
        if options.strict:
            raise StrictError(f"xpu_extension: {cause}") from None
        warn_once(cause.consequence)
        return Block(), Report(note=cause.consequence)
    budget = Budget() if backend.interpreted and options.device is None else None
    checker = Checker() if options.check else None
    block = Block(backend, options.overloads, options.strict, budget, checker, options.background)
    block.tallies.append(block.unfused.copy)
    registration.acquire(block)
    return block, Report(functools.partial(_summed, block.tallies), "", checker.findings if checker else None)


def _summed(tallies: list[Totals]) -> Counter[Outcome]:
    totals: Counter[Outcome] = Counter()
    for tally in tallies:
        totals.update(tally())
    return totals


class _Context:
    """What `use_open_triton` returns. It can be entered again, also while open and from several threads."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._entered: list[tuple[int, Block]] = []

    @hide_from_dynamo
    def __enter__(self) -> Report:
        block, report = _open(self._options)
        self._entered.append((threading.get_ident(), block))
        blocks.push(block)
        return report

    @hide_from_dynamo
    def __exit__(self, *exception: object) -> None:
        thread, entry = threading.get_ident(), self._entered[-1]
        if entry[0] != thread:
            entry = next((other for other in self._entered[::-1] if other[0] == thread), entry)
        self._entered.remove(entry)
        blocks.close(entry[1])
        registration.release(entry[1])

    def __call__(self, function: F) -> F:
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with _Context(self._options):
                return await function(*args, **kwargs)

        async def streamed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            """The block is closed while the consumer has an item. Closing reaches the generator as a throw."""
            generator = function(*args, **kwargs)
            step = generator.asend(None)
            while True:
                try:
                    with _Context(self._options):
                        item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = generator.asend((yield item))
                except BaseException as error:
                    step = generator.athrow(error)

        if inspect.iscoroutinefunction(function):
            return cast(F, functools.wraps(function)(awaited))
        if inspect.isasyncgenfunction(function):
            return cast(F, functools.wraps(function)(streamed))
        return cast(F, decorate_with_context(lambda: _Context(self._options), function))


@hide_from_dynamo
def use_open_triton(
    enabled: bool = True,
    *,
    include: Names = None,
    exclude: Names = None,
    device: str | torch.device | None = None,
    strict: bool = False,
    check: bool = False,
    background: bool = False,
) -> _Context:
    """Run PyTorch ops on Triton kernels inside a `with` block or a decorated function. Entering gives a `Report`.

    A block belongs to its thread and to the backward passes started in it. The innermost block decides.

    Args:
        enabled: False turns the overrides off for the block.
        include: Serve only these ops. `registered_ops()` lists the names.
        exclude: Leave these ops to PyTorch.
        device: The type of device whose tensors are served. By default the accelerator, or without one the CPU.
            "cpu" runs the kernels in Triton's interpreter, which is for checking and not for speed.
        strict: Raise `StrictError` when a valid call is unsupported or a kernel fails to build.
        check: Also run each served call on PyTorch's kernel, and report any mismatch. This is slow.
        background: Never wait for a kernel to compile. PyTorch serves its calls until then, so the last bits of a
            result depend on timing.
    """
    if enabled not in (True, False):
        raise TypeError(
            f"enabled must be True or False, not {enabled!r}. "
            "As a decorator write @use_open_triton(), and name ops with include=."
        )
    return _Context(_Options(enabled, select(include, exclude), device_type(device), strict, check, bool(background)))


@hide_from_dynamo
def enable(
    *,
    include: Names = None,
    exclude: Names = None,
    device: str | torch.device | None = None,
    strict: bool = False,
    check: bool = False,
    background: bool = False,
) -> Report:
    """Turn the overrides on for every thread, wherever no block says otherwise. Replaces an earlier `enable`."""
    block, report = _open(
        _Options(True, select(include, exclude), device_type(device), strict, check, bool(background))
    )
    registration.set_default(block)
    return report


@hide_from_dynamo
def disable() -> None:
    """Undo `enable`. Open blocks keep their own setting."""
    registration.set_default(Block())


@hide_from_dynamo
def is_enabled() -> bool:
    """Whether the overrides are on for the calling thread."""
    return blocks.current().backend is not None
