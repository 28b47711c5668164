"""The data that passes between a planner and a launcher.

A planner turns the metadata of one call into a `Plan`, or raises `Decline`. It never sees a tensor or the value of a
run-time scalar, so its answer holds for every call with the same metadata.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16
"""The widest load, and so the only pointer alignment that a plan may rely on."""

MAX_COARSE_AREA = 16384
"""Elements in a tile that grew to shorten its grid. More would serve larger inputs, but may not fit on the chip."""

cached = functools.lru_cache(maxsize=512)
"""For planners' helpers. A new shape waits for its plan, and most of that plan is the same as the last one's."""

TYPE_NAMES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, complex: torch.complex128}


def number_dtype(value: complex) -> torch.dtype:
    """What a Python number counts as in type promotion."""
    return _NUMBER_DTYPES.get(type(value)) or torch.get_default_dtype()


class Decline(Exception):
    """Leave the call to PyTorch on purpose. The message is the reason that the report shows."""


class Unsupported(Decline):
    """Leave the call to PyTorch for want of a kernel. Strict mode raises if the call is valid."""


def require(valid: bool) -> None:
    """Leave an invalid call to PyTorch, so that the error is PyTorch's own."""
    if not valid:
        raise Decline("invalid call")


@dataclass(frozen=True, eq=False)
class Device:
    """What a planner may know about the device."""

    type: str
    multiprocessors: int
    warp_size: int
    shared_bytes: int
    dtypes: frozenset[torch.dtype] = frozenset(TYPE_NAMES)
    max_threads: int = 1024
    max_programs: int = 2**31 - 1

    def require_dtypes(self, *dtypes: torch.dtype) -> None:
        for dtype in dtypes:
            if dtype not in self.dtypes:
                raise Unsupported("complex dtype" if dtype.is_complex else "unsupported dtype")

    def coarsened(self, side: int, across: int, programs: Callable[[int], int]) -> int:
        """One side of a `side` by `across` tile, doubled while `programs(side)` overflows the grid and it may grow."""
        while programs(side) > self.max_programs and 2 * side * across <= MAX_COARSE_AREA:
            side *= 2
        return side


@dataclass(frozen=True, eq=False)
class Kind:
    """All that a compiled kernel knows of a run-time argument: its Triton type and a number that divides it."""

    type: str
    divisor: int


kind_of = functools.cache(Kind)


@cached
def _derived(
    dtype: torch.dtype, aligned: bool, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[Kind, int, int, int]:
    """The pointer's kind, then the elements in the widest load, in the tensor, and between its two ends."""
    kind = kind_of(f"*{TYPE_NAMES.get(dtype)}", VECTOR_BYTES if aligned else 1)
    span = sum(map(operator.mul, shape, strides)) - sum(strides) + 1
    return kind, VECTOR_BYTES // dtype.itemsize, math.prod(shape), span


class Tensor:
    """An input, a buffer or a view of one. As a kernel argument it is the pointer to its first element.

    `slot` numbers the call's tensors and run-time scalars in order, and the plan's buffers after them.
    """

    __slots__ = ("aligned", "byte_offset", "dtype", "kind", "numel", "shape", "slot", "span", "strides", "vector")

    def __init__(
        self,
        slot: int,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int],
        aligned: bool = True,
        byte_offset: int = 0,
    ) -> None:
        self.slot, self.dtype, self.aligned, self.byte_offset = slot, dtype, aligned, byte_offset
        self.shape: tuple[int, ...] = tuple(shape)
        self.strides: tuple[int, ...] = tuple(strides)
        self.kind, self.vector, self.numel, self.span = _derived(dtype, aligned, self.shape, self.strides)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        shift = offset * self.dtype.itemsize
        aligned = self.aligned and shift % VECTOR_BYTES == 0
        return Tensor(self.slot, self.dtype, shape, strides, aligned, self.byte_offset + shift)

    def retyped(self, dtype: torch.dtype) -> Tensor:
        """The same bits, as a dtype of the same size."""
        return Tensor(self.slot, dtype, self.shape, self.strides, self.aligned, self.byte_offset)

    def with_last(self, dim: int) -> Tensor:
        """That dimension moved to the end. A 0-d tensor gets one."""
        shape, strides = self.shape or (1,), self.strides or (1,)
        order = [*range(dim), *range(dim + 1, len(shape)), dim]
        return self.view([shape[index] for index in order], [strides[index] for index in order])

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        return self.view((*self.shape[:dim], length, *self.shape[dim + 1 :]), self.strides, start * self.strides[dim])


@dataclass(slots=True, eq=False)
class Scalar:
    """A Python number (`wrapped`) or a 0-d host tensor, whose value is read at each call."""

    slot: int
    dtype: torch.dtype
    wrapped: bool
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def passed_as(self, dtype: torch.dtype) -> ScalarArgument:
        """The kernel argument. `dtype` is int64, float32 or float64."""
        return ScalarArgument(self.slot, kind_of(TYPE_NAMES[dtype], 1))


@dataclass(slots=True)
class ScalarArgument:
    slot: int
    kind: Kind


@dataclass(slots=True)
class Number:
    """A value that the plan fixes and the kernel takes at run time, so that changing it compiles nothing."""

    value: float
    kind: Kind


@cached
def integer(value: int, divisor: int = 1) -> Number:
    """A run-time size or stride. The compiler is told if `divisor` divides it, which is what allows vector loads."""
    return Number(value, kind_of("i32" if -(2**31) <= value < 2**31 else "i64", 1 if value % divisor else divisor))


@cached
def real(value: float, dtype: torch.dtype) -> Number:
    """A run-time float32 or float64."""
    return Number(float(value), kind_of(TYPE_NAMES[dtype], 1))


class TargetFlag(enum.Enum):
    """A constant that reaches the kernel as a bool: whether it holds for the back end that compiles it."""

    MAY_DROP_VOLATILE = enum.auto()
    """AMD's does, and takes the cache modifier ".cv" in its place. NVIDIA's refuses the two together."""


@dataclass(slots=True)
class Operand:
    """The kernel argument `(tensor, *tuples)`, where the tuples hold Numbers and constants.

    They come taken apart into their `kinds` and their `numbers`, so that many plans can share that work.
    """

    tensor: Tensor
    kinds: tuple[Any, ...]
    numbers: tuple[Number, ...]


@dataclass(slots=True)
class Launch:
    """An argument is a Tensor, ScalarArgument, Number or Operand, a tuple of arguments, named or not, or a constant."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    warps: int
    fuse_multiply_add: bool


@dataclass(slots=True)
class Call:
    """A call of an op through the dispatcher. An argument is a Tensor, a Scalar, a constant or a list of those."""

    overload: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Tensor | None, ...]
    after: int
    """The number of launches that come before it."""


Layout = tuple[torch.dtype, Sequence[int], Sequence[int] | None]
"""A dtype, a shape, and strides or None for contiguous ones."""

AS_IT_COMES: Layout = torch.uint8, (-1,), (0,)
"""For a call's result that no kernel reads, which may be any tensor or none."""

Result = Tensor | list[Tensor] | None


class InRange(NamedTuple):
    """Guard: the scalar in `slot` lies within the limits. Infinity and NaN pass unless it must be `finite`."""

    slot: int
    low: float
    high: float
    finite: bool = False


class Apart(NamedTuple):
    """Guard: a written input shares no memory with another input.

    With `distance` the other's address less the written one's, it holds when `distance` is outside (`low`, `high`),
    when it is 0 and `may_coincide`, or when the two interleave: `gap_low <= distance % period <= gap_high`.
    """

    written: int
    other: int
    low: int
    high: int
    may_coincide: bool
    period: int
    gap_low: int
    gap_high: int


class Plan:
    """Buffers to allocate, kernels to launch and ops to call for one kind of call. A planner fills it in."""

    __slots__ = (
        "apart",
        "atomics",
        "buffers",
        "calls",
        "device",
        "inputs",
        "launches",
        "needs_spare_memory",
        "owns_inputs",
        "ranges",
        "results",
        "sources",
        "written",
    )

    def __init__(self, device: Device, inputs: int) -> None:
        self.device = device
        self.inputs = inputs
        self.sources: Sequence[Tensor | Scalar] = ()
        """The inputs, by slot."""
        self.buffers: list[Tensor] = []
        """The later slots: what the plan allocates, and what its calls return."""
        self.launches: list[Launch] = []
        self.calls: list[Call] = []
        self.written: list[int] = []
        self.ranges: list[InRange] = []
        self.apart: list[Apart] = []
        self.atomics = False
        self.needs_spare_memory = False
        """PyTorch's kernel takes less, and so gets the call if memory runs out. Such a plan writes no input."""
        self.owns_inputs = False
        """The caller keeps no reference to them, so each is let go after its last step."""
        self.results: tuple[Result, ...] = ()

    def allocate(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> Tensor:
        """An uninitialised output or scratch buffer, contiguous by default."""
        strides = contiguous_strides(tuple(shape)) if strides is None else strides
        buffer = Tensor(self.inputs + len(self.buffers), dtype, shape, strides)
        self.buffers.append(buffer)
        return buffer

    def launch(
        self,
        kernel: Any,
        programs: int,
        *arguments: Any,
        threads: int = 128,
        fuse_multiply_add: bool = True,
        **named: Any,
    ) -> None:
        """Kernels take a 1-D grid and split the program number themselves, because the other axes are short.

        The kernel's arguments come in order, by name, or first the one way and then the other.
        """
        if named:
            arguments += _binder(kernel, len(arguments), tuple(named))(named)
        device = self.device
        if programs > device.max_programs:
            raise Unsupported("too large for the device's grid")
        warps = max(1, min(threads, device.max_threads) // device.warp_size)
        self.launches.append(Launch(kernel, (programs, 1, 1), arguments, warps, fuse_multiply_add))

    def call(
        self, overload: Any, /, *arguments: Any, results: Sequence[Layout | None] = (), **keywords: Any
    ) -> tuple[Any, ...]:
        """Call an op such as `aten.sort.stable`, after the launches so far. It may write to its arguments.

        `results` has the layout of each tensor that the op returns, those in lists included, or None to drop it.
        Returns a `Tensor` or None for each. A result with other strides or an unaligned address is copied to fit.
        """
        tensors = tuple([layout and self.allocate(*layout) for layout in results])
        self.calls.append(Call(overload, arguments, keywords, tensors, len(self.launches)))
        return tensors

    def uses_atomics(self) -> None:
        """The results depend on timing, so the call goes to PyTorch whenever deterministic mode is on."""
        self.atomics = True

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether it is its slot's tensor, and not some other view of that."""
        base = self.buffers[tensor.slot - self.inputs] if tensor.slot >= self.inputs else self.sources[tensor.slot]
        return tensor is base or (
            not tensor.byte_offset
            and (tensor.dtype, tensor.shape, tensor.strides) == (base.dtype, base.shape, base.strides)
        )


@cached
def _binder(kernel: Any, start: int, given: tuple[str, ...]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    names = kernel.arg_names[start:]
    if sorted(given) != sorted(names):
        raise TypeError(f"{kernel.__name__} needs {', '.join(names)} by name, not {', '.join(given)}")
    return operator.itemgetter(*names) if len(names) > 1 else lambda named: (named[names[0]],)


@cached
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(strides[::-1])
