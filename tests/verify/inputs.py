"""Describes test inputs by their layout, builds them, and copies them with that layout intact."""

import dataclasses

import torch
from torch.utils._pytree import tree_map

from tests.verify.reference import moved, skip_if_float64

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
TRANSPOSED = (1, 0)
CHANNELS_LAST = (0, 2, 3, 1)
DENSE, FROZEN, FP32 = {}, {"grad": False}, {"dtype": torch.float32}
NAN, INF = float("nan"), float("inf")


@dataclasses.dataclass(frozen=True)
class Input:
    """A tensor to build. Gaps in its storage are random too, so that a stray read or write shows."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    order: tuple | None = None  # dimensions from the slowest in memory to the fastest
    steps: tuple | None = None  # for each dimension: 1 is dense, 2 is every second element, 0 is expanded
    pad: int = 0  # unused elements after each run of the fastest dimension
    offset: int = 0
    mean: float = 0.0
    std: float = 1.0
    classes: int = 0  # makes the values indices below this
    negative: bool = False  # half of those indices count from the end
    distinct: bool = False  # none comes twice among `classes` neighbours in storage
    put: tuple = ()  # (index, value) pairs that replace random values
    grad: bool = False
    on_cpu: bool = False

    def build(self, device):
        skip_if_float64(self.dtype)
        rank = len(self.shape)
        strides, span, pad = [0] * rank, 1, self.pad
        for dim in reversed(self.order or range(rank)):
            if step := self.steps[dim] if self.steps else 1:
                strides[dim] = span * step
                span, pad = strides[dim] * max(self.shape[dim], 1) + pad, 0
        storage = self._random(self.offset + span, "cpu" if self.on_cpu else device)
        tensor = storage.as_strided(self.shape, strides, self.offset).detach()
        for index, value in self.put:
            tensor[index] = value
        return tensor.requires_grad_(self.grad)

    def _random(self, count, device):
        if self.classes:
            return self._indices(count, device).to(self.dtype)
        if self.dtype == torch.bool:
            return torch.rand(count, device=device) < 0.5
        if self.dtype.is_floating_point or self.dtype.is_complex:
            wide = self.dtype if self.dtype.itemsize >= 4 else torch.float32
            return (torch.randn(count, dtype=wide, device=device) * self.std + self.mean).to(self.dtype)
        # The whole range, so that overflow must wrap and nothing can pass through a float unnoticed.
        return torch.randint(-(2**62), 2**62, (count,), device=device).to(self.dtype)

    def _indices(self, count, device):
        if self.distinct:
            indices = torch.randperm(self.classes, device=device)[torch.arange(count, device=device) % self.classes]
        else:
            indices = torch.randint(self.classes, (count,), device=device)
        return indices - self.classes * torch.randint_like(indices, 2) if self.negative else indices


def vector(dtype=torch.float32, **options):
    return Input((1031,), dtype, **options)


def matrix(dtype=torch.float32, **options):
    return Input((37, 131), dtype, **options)


def listed(values, dtype=torch.float32, **options):
    """An `Input` that holds `values`."""
    return Input((len(values),), dtype, put=tuple(enumerate(values)), **options)


def whole_storage(tensor):
    """Everything in the storage behind `tensor`, as one dimension."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def replicate(args, widen=False):
    """Copy `args`, keeping strides, offsets and shared storage.

    `widen` makes them the reference's arguments: in float64, and on its device.
    """
    storages = {}

    def convert(dtype):
        return torch.float64 if widen and dtype.is_floating_point else dtype

    def copy(arg):
        if isinstance(arg, torch.dtype):
            return convert(arg)
        if not isinstance(arg, torch.Tensor):
            return arg
        key = arg.untyped_storage()
        if key not in storages:
            storage = moved(whole_storage(arg)) if widen else whole_storage(arg)
            storages[key] = storage.to(convert(arg.dtype), copy=True)
        view = storages[key].as_strided(arg.shape, arg.stride(), arg.storage_offset())
        return view.detach().requires_grad_(arg.requires_grad)

    return tree_map(copy, args)


def short_name(dtype):
    return str(dtype).removeprefix("torch.")


def optional_leaf(shape, dtype, options):
    """An `Input` that requires a gradient unless `options` say otherwise, or None for no options."""
    return None if options is None else Input(shape, **{"dtype": dtype, "grad": True, **options})


def leaf(*shape, dtype=torch.float64, **options):
    return Input(shape, dtype, grad=True, **options)


def leaves_and_upstream(shape, parameters, dtype=torch.float32):
    """An input, so many parameters of the size of its second dimension, and the gradient of a result like it."""
    return leaf(*shape, dtype=dtype), *[leaf(shape[1], dtype=dtype)] * parameters, Input(shape, dtype)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
