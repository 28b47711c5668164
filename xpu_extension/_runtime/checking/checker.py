"""Making a served call again on PyTorch's kernel. The launcher keeps every op in here native."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._base.errors import describe, warn_once
from ..._compat.torch_api import is_capturing, without_torch_function
from .closeness import difference
from .findings import Findings, Mismatch, describe_arguments, reproduction, span_of

if TYPE_CHECKING:
    from ..signature import Signature

Change = Callable[[Tensor], Tensor]
_MOVES = 3
"""Enough that a single result is unlikely to stay put in all of them by luck."""


class Checker:
    def __init__(self) -> None:
        self.findings = Findings()
        self._lock = threading.Lock()

    def prepare(self, signature: Signature, values: Sequence[Any]) -> Callable[[Any], None]:
        """Call this before the kernel runs, and what it returns with the kernel's results."""
        device = next((leaf.device for leaf in _leaves(values) if isinstance(leaf, Tensor) and not leaf.is_cpu), None)
        device_type = device.type if device else "cpu"
        if torch.Tag.nondeterministic_seeded in signature.overload.tags:
            return self._skip("random calls")
        if self.skips_capture(device_type):
            return lambda results: None
        try:
            with undisturbed(device_type):
                before = copied(values)
        except torch.OutOfMemoryError:
            return self._skip("calls for want of memory")
        return functools.partial(self._judge, signature, device_type, before, values)

    def skips_capture(self, device_type: str) -> bool:
        skips = is_capturing(device_type)
        self.findings.skipped.update(["calls during graph capture"] * skips)
        return skips

    def record(self, calls: int, mismatch: Mismatch | None) -> None:
        """Calls that were compared elsewhere, and the first of them that differed."""
        with self._lock:
            self.findings.checked += calls
            if mismatch:
                known = self.findings.mismatches.setdefault((mismatch.op, mismatch.arguments), mismatch)
                known.calls += known is not mismatch
                warn_once(f"check failed for {mismatch}", ("mismatch", mismatch.op))

    def _skip(self, reason: str) -> Callable[[Any], None]:
        return lambda results: self.findings.skipped.update([reason])

    def _judge(
        self, signature: Signature, device_type: str, before: Sequence[Any], after: Sequence[Any], results: Any
    ) -> None:
        with undisturbed(device_type):
            try:
                error = _compare(signature, before, after, results)
            except torch.OutOfMemoryError:
                return self._skip("calls for want of memory")(results)
            with self._lock:
                self.findings.checked += 1
                if error:
                    self._record(signature, device_type, before, error)

    def _record(self, signature: Signature, device_type: str, values: Sequence[Any], error: str) -> None:
        op, key = signature.op, (signature.op.overload, describe_arguments(values))
        if known := self.findings.mismatches.get(key):
            known.calls += 1
            return
        name = str(signature.callable_with(values))
        program = reproduction(name, *signature.spread(values), device_type, op.registered_by)
        mismatch = self.findings.mismatches[key] = Mismatch(*key, error, program)
        warn_once(f"check failed for {mismatch}", ("mismatch", op))


@contextlib.contextmanager
def undisturbed(device_type: str) -> Iterator[None]:
    with without_torch_function(), torch.no_grad(), torch.autocast(device_type, enabled=False):
        yield


def _leaves(values: Any) -> list[Any]:
    return [leaf for value in values for leaf in _leaves(value)] if isinstance(values, list | tuple) else [values]


def copied(value: Any, change: Change | None = None) -> Any:
    """With the same strides and alignment. A `change` widens floats to float64, and then applies."""
    if isinstance(value, list | tuple):
        return [copied(item, change) for item in value]
    if isinstance(value, torch.dtype) and change and value.is_floating_point:
        return torch.float64
    if not isinstance(value, Tensor):
        return value
    if change and 0 in value.stride():
        value = value.contiguous()  # so that its elements move apart
    offset, span = value.data_ptr() % 16 // value.itemsize, span_of(value)
    flat = value.new_zeros(offset + span)
    flat[offset:] = value.detach().as_strided((span,), (1,))
    if change and flat.is_floating_point():
        flat = change(flat)
    return flat.as_strided(value.shape, value.stride(), offset)


def _moved(flat: Tensor, move: int) -> Tensor:
    """Each element by up to a rounding error of the arithmetic. Drawing the errors would disturb the random stream."""
    eps = torch.finfo(torch.promote_types(flat.dtype, torch.float32)).eps
    index = torch.arange(1, len(flat) + 1, dtype=torch.float64, device=flat.device)
    return flat.double() * (1 + eps * (index.sqrt_().mul_(1e5 * move + 12345.678)).sin_())


CHANGES: list[Change] = [Tensor.double, *(functools.partial(_moved, move=move) for move in range(_MOVES))]
"""Those of the inputs that give a result's references."""


def _compare(signature: Signature, before: Sequence[Any], after: Sequence[Any], results: Any) -> str | None:
    def run(change: Change | None = None) -> list[Any]:
        """The results, then the arguments as the call left them."""
        values = copied(before, change)
        args, kwargs = signature.spread(values)
        return _leaves([signature.callable_with(values)(*args, **kwargs), values])

    @functools.cache
    def references() -> list[list[Any]]:
        try:
            return [run(change) for change in CHANGES]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return []  # the op or the device has no float64

    try:
        native = run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"PyTorch raises {describe(error)}"
    ours, count = _leaves([results, after]), len(_leaves(results))
    if len(ours) != len(native):
        return f"gives {count} results, where PyTorch gives {len(native) - len(ours) + count}"
    for index, (our, their) in enumerate(zip(ours, native, strict=True)):
        name = f"result {index}" if index < count else f"argument {index - count}, after the call,"
        if isinstance(our, Tensor) and isinstance(their, Tensor):
            if problem := difference(our, their, lambda at=index: [outputs[at] for outputs in references()]):  # type: ignore[misc]
                return f"{name} {problem}"
        elif index < count and (type(our) is not type(their) or our != their):
            return f"{name} is {describe_arguments([our])}, where PyTorch's is {describe_arguments([their])}"
    return None
