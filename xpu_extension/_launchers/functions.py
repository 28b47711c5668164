"""Calling the plain function that a user registered for an op."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._compat.torch_api import schema_of, without_torch_function
from .._runtime.blocks import Block, current
from .._runtime.budget import Budget
from .._runtime.extending.calls import checked_result, prepare_writes
from .._runtime.refusal import refusal_for
from .._runtime.signature import Signature
from ..ops.core.plan import Decline


def call_function(signature: Signature, values: Sequence[Any]) -> Any:
    """Its result, or a `Refusal`. The launcher keeps the ops that it calls native."""
    op, contract, block = signature.op, signature.contract, current()
    assert op.function and contract
    writes = bool(contract.written) or schema_of(signature.overload).is_mutable
    args, kwargs = signature.spread(values)
    judge = block.checker.prepare(signature, values) if block.checker else None
    with without_torch_function():
        try:
            signature.require_plain(values)
            if contract.written:
                prepare_writes(contract, values)
            with _launching(block, writes):
                result = op.function(*args, **kwargs)
        except Exception as error:
            # After an unplanned error an input may be half written, and PyTorch's kernel would start from that.
            if writes and not isinstance(error, Decline):
                raise
            return refusal_for(op, error, "raised an error")
        result = checked_result(contract, result, values)
    if judge:
        judge(result)
    return result


def _launching(block: Block, writes: bool) -> contextlib.AbstractContextManager[None]:
    """A function that writes to an argument cannot be given up half way, so it has no budget."""
    if not (block.backend and block.backend.interpreted):
        return contextlib.nullcontext()
    from .._compat.triton_launches import interpreting_launches

    return interpreting_launches(functools.partial(_within, None if writes else block.budget))


def _within(budget: Budget | None, launch: Callable[[], None], elements: int) -> None:
    if budget is None:
        launch()
    elif reason := budget.run(launch, elements, ()):
        raise Decline(reason)
