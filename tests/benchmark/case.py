"""What a benchmark case is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EPS = 1e-5


@dataclass(frozen=True)
class Benchmark:
    name: str
    group: str
    make: Callable[..., tuple]  # make(device, small=False) gives fresh random arguments; call it outside any block
    run: Callable  # run(*arguments) gives a tensor or a tuple of tensors
    overloads: tuple[str, ...]  # what the report must show as hit
    bytes_moved: int  # at full size, each input read once and each output written once
    fused: Callable | None = None  # what we run in place of `run`, if the user has to ask for it
    make_steady: Callable[..., tuple] | None = None  # arguments without randomness, to check results on

    @property
    def ours(self) -> Callable:
        return self.fused or self.run


@dataclass(frozen=True)
class ForwardBackward:
    """A `run` that takes (output gradient, *arguments). Peers replace or compile `forward` alone."""

    forward: Callable

    def __call__(self, grad, *args):
        output = self.forward(*args)
        leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        return output.detach(), *torch.autograd.grad(output, leaves, grad)


@dataclass(frozen=True)
class Operand:
    """A random tensor. Its layout is "transposed", "channels_last", a permutation of `shape`, or contiguous."""

    dtype: str
    shape: tuple[int, ...]
    layout: str | tuple[int, ...] = ""

    def __str__(self):
        layout = f"permute{self.layout}" if isinstance(self.layout, tuple) else self.layout
        return f"{self.dtype} {'x'.join(map(str, self.shape))} {layout}".strip()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape that the op sees."""
        return tuple(self.shape[dim] for dim in self._order)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def _order(self) -> tuple[int, ...]:
        if isinstance(self.layout, tuple):
            return self.layout
        return (1, 0) if self.layout == "transposed" else tuple(range(len(self.shape)))

    def make(self, device, small=False) -> torch.Tensor:
        # Equal sizes shrink alike and 1 stays 1, so small operands still broadcast.
        shape = [size.bit_length() for size in self.shape] if small else self.shape
        tensor = torch.randn(shape, dtype=DTYPES[self.dtype], device=device).permute(self._order)
        return tensor.contiguous(memory_format=torch.channels_last) if self.layout == "channels_last" else tensor


def bf16(*shape, layout=""):
    return Operand("bf16", shape, layout)


def fp16(*shape, layout=""):
    return Operand("fp16", shape, layout)


def fp32(*shape, layout=""):
    return Operand("fp32", shape, layout)


QUERIES, HIDDEN, FEATURE_MAPS = bf16(8, 2048, 32, 128), bf16(16384, 4096), bf16(64, 256, 56, 56)


def maker(*operands: Operand):
    return lambda device, small=False: tuple(operand.make(device, small) for operand in operands)


def with_constants(make, *constants):
    return lambda device, small=False: (*make(device, small), *constants)


def training(case: Benchmark, backward: str, moved: int, scalar=False) -> Benchmark:
    """The case with its backward pass. Its result is a `scalar`, or else shaped as its first argument is."""

    def with_gradient(make):
        def make_both(device, small=False):
            args = make(device, small)
            leaves = (
                arg.requires_grad_(arg.is_floating_point()) if isinstance(arg, torch.Tensor) else arg for arg in args
            )
            return args[0].new_ones(()) if scalar else torch.randn_like(args[0]), *leaves

        return make and make_both

    return Benchmark(
        f"{case.name} fwd+bwd",
        case.group,
        with_gradient(case.make),
        ForwardBackward(case.run),
        (*case.overloads, backward),
        moved,
        case.fused and ForwardBackward(case.fused),
        with_gradient(case.make_steady),
    )


def pointwise_benchmark(group: str, overload: str, *operands: Operand, constants=()) -> Benchmark:
    """The result is as large as the first operand."""
    packet = overload.partition(".")[0]
    op = getattr(torch.ops.aten, packet)
    name = f"{packet} {', '.join(map(str, (*operands, *constants)))}"
    moved = operands[0].nbytes + sum(operand.nbytes for operand in operands)
    return Benchmark(
        name, group, with_constants(maker(*operands), *constants), lambda *args: op(*args), (overload,), moved
    )


def channel_norm_benchmarks(group: str, run: Callable, x: Operand) -> list[Benchmark]:
    """Forward, and forward with backward, of a norm that has a weight and a bias for each channel."""
    channel, name = Operand(x.dtype, x.sizes[1:2]), run.__name__
    forward = Benchmark(f"{name} {x}", group, maker(x, channel, channel), run, (name,), 2 * x.nbytes)
    return [forward, training(forward, name, 5 * x.nbytes)]
