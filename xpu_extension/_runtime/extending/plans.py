"""Holding a user's plan to the op's schema, and adding the guards that a built-in planner asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._compat.torch_api import bound_arguments, is_overload, schema_of
from ..._compat.triton_source import is_kernel, parameter_names, stored_through
from ...ops.core.overlap import write_in_place
from ...ops.core.plan import Decline, Device, Operand, Plan, Scalar, Tensor
from .contract import Contract, items_of


class UserPlan(Plan):
    __slots__ = ("contract",)

    def __init__(self, device: Device, inputs: int, contract: Contract) -> None:
        super().__init__(device, inputs)
        self.contract = contract

    def fill(self, planner: Callable[..., Any], arguments: Sequence[Any], values: Sequence[Any]) -> UserPlan:
        """`arguments` describe the call's `values`. Raises `Decline`, or a TypeError that names the op."""
        contract = self.contract
        if contract.out_layouts(values):
            raise Decline("out= of another shape")
        inputs = {
            item.slot: (position, item)
            for position, argument in enumerate(arguments)
            for item in items_of(argument)
            if isinstance(item, Tensor | Scalar)
        }
        written = [item for position, item in inputs.values() if position in contract.written]
        targets = [item for item in written if isinstance(item, Tensor)]
        if len(targets) < len(written):
            raise Decline("tensors on different devices")

        results = planner(self, *arguments)
        if len(contract.returns) == 1 and isinstance(results, tuple) and len(results) == 1:
            (results,) = results
        if isinstance(results, Tensor) and results.slot in inputs and self.is_whole(results):
            results = inputs[results.slot][1]
        checked = contract.checked(results, arguments, values, Tensor)
        self.results = tuple(list(result) if isinstance(result, tuple) else result for result in checked)
        self._check_buffers()
        for slot in (*self.written, *self._check_launches(), *self._check_calls()):
            if slot in inputs and inputs[slot][0] not in contract.written:
                raise contract.broken(f"writes to {contract.names[inputs[slot][0]]!r}, which the op only reads")
        self._guard(targets, [item for _, item in inputs.values()])
        return self

    def _check_buffers(self) -> None:
        unused = {buffer.slot: buffer for buffer in self.buffers}
        for result, position in zip(self.results, self.contract.returned, strict=True):
            for item in items_of(result) if result is not None and position is None else ():
                if not (unused.pop(item.slot, None) and self.is_whole(item)):
                    raise self.contract.broken(
                        "must return each new result as a whole buffer of its own from plan.allocate"
                    )

    def _check_calls(self) -> Iterator[int]:
        """Yields the slots that they write."""
        for call in self.calls:
            if not is_overload(call.overload):
                raise self.contract.broken(f"calls {call.overload}, not an overload such as torch.ops.aten.mm.default")
            values = bound_arguments(call.overload, call.arguments, call.keywords)
            for argument, value in zip(schema_of(call.overload).arguments, values, strict=True):
                if argument.alias_info and argument.alias_info.is_write:
                    yield from (item.slot for item in items_of(value) if isinstance(item, Tensor))

    def _check_launches(self) -> Iterator[int]:
        """Yields the slots that their kernels plainly store to."""
        for launch in self.launches:
            if not is_kernel(launch.kernel):
                raise self.contract.broken(f"launches a {type(launch.kernel).__name__}, not a triton.jit function")
            names = parameter_names(launch.kernel)
            if len(launch.arguments) > len(names):
                raise self.contract.broken(f"passes {len(launch.arguments)} arguments for {', '.join(names)}")
            for name, argument in zip(names, launch.arguments, strict=False):
                for leaf in _leaves(argument):
                    if isinstance(leaf, Scalar):
                        raise self.contract.broken(f"passes a Scalar for {name!r}. Pass its passed_as(dtype)")
                    if isinstance(leaf, Tensor):
                        self.device.require_dtypes(leaf.dtype)
                if isinstance(argument, Tensor) and name in stored_through(launch.kernel):
                    yield argument.slot

    def _guard(self, targets: list[Tensor], inputs: list[Tensor | Scalar]) -> None:
        for target in targets:
            write_in_place(self, target, [item for item in inputs if item is not target])
        # Only one pass of a pointwise op is sure to read an element before it overwrites it.
        one_pass = self.contract.pointwise and len(self.launches) + len(self.calls) == 1
        self.written = list(dict.fromkeys(self.written))
        self.apart = [
            guard if one_pass and guard.other not in self.written else guard._replace(may_coincide=False)
            for guard in dict.fromkeys(self.apart)
        ]


def _leaves(argument: Any) -> list[Any]:
    if isinstance(argument, tuple | list):
        return [leaf for item in argument for leaf in _leaves(item)]
    return [argument.tensor if isinstance(argument, Operand) else argument]
