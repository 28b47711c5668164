"""Calling the plain function that a user registered for an op."""

from collections.abc import Sequence
from typing import Any

from .._blocks import current
from .._planning import Signature
from .._private.torch_api import schema_of, without_torch_function
from .._refusal import refusal_for
from ..ops.plan import Decline


def call_function(signature: Signature, values: Sequence[Any]) -> Any:
    """Its result, or a `Refusal`. The launcher keeps the ops that it calls native."""
    op, checker = signature.op, current().checker
    assert op.function
    args, kwargs = signature.spread(values)
    judge = checker.prepare(signature, values) if checker else None
    try:
        with without_torch_function():
            signature.require_plain(values)
            result = op.function(*args, **kwargs)
    except Exception as error:
        # After an unplanned error an input may be half written, and PyTorch's kernel would start from that.
        if not isinstance(error, Decline) and schema_of(signature.overload).is_mutable:
            raise
        return refusal_for(op.overload, error, "raised an error")
    returns = schema_of(signature.overload).returns
    if len(returns) > 1 and not (isinstance(result, tuple | list) and len(result) == len(returns)):
        raise TypeError(f"xpu_extension: the function for {op.overload} must return {len(returns)} results")
    if len(returns) == 1 and result is None:
        raise TypeError(
            f"xpu_extension: the function for {op.overload} returned None. To pass a call on, raise Decline"
        )
    if judge:
        judge(result)
    return result
