"""Benchmark cases for softmax, cross entropy, data movement and activations."""

import torch
import torch.nn.functional as F

from tests.benchmark.case import DTYPES, Benchmark, Operand, bf16, fp32, maker, training


def softmax(x, dim):
    return x.softmax(dim)


def cross_entropy(x, target):
    return F.cross_entropy(x, target)


def contiguous(x):
    return x.contiguous()


def cast(x, dtype):
    return x.to(dtype)


def swap_halves(x):
    return torch.cat(x.chunk(2, -1)[::-1], -1)


def stack(*tensors):
    return torch.stack(tensors)


def roll(x, shifts, dims):
    return x.roll(shifts, dims)


def _with(make, *constants):
    return lambda device, small=False: (*make(device, small), *constants)


def softmax_cases(group: str, x: Operand, dim=-1) -> list[Benchmark]:
    """Forward, and forward with backward."""
    name = f"softmax {x}{'' if dim == -1 else f' over {dim}'}"
    forward = Benchmark(name, group, _with(maker(x), dim), softmax, ("_softmax",), 2 * x.nbytes)
    return [forward, training(forward, "_softmax_backward_data", 5 * x.nbytes)]


def cross_entropy_cases(group: str, x: Operand) -> list[Benchmark]:
    def make(device, small=False):
        logits = x.make(device, small)
        return logits, torch.randint(logits.shape[1], logits[:, 0].shape, device=device)

    forward = Benchmark(f"cross_entropy {x}", group, make, cross_entropy, ("cross_entropy",), x.nbytes)
    return [forward, training(forward, "cross_entropy_backward", 3 * x.nbytes, scalar=True)]


def contiguous_case(group: str, x: Operand) -> Benchmark:
    return Benchmark(f"contiguous {x}", group, maker(x), contiguous, ("copy_",), 2 * x.nbytes)


def cast_case(group: str, x: Operand, dtype: str) -> Benchmark:
    moved = x.nbytes + Operand(dtype, x.shape).nbytes
    return Benchmark(f"cast {x} to {dtype}", group, _with(maker(x), DTYPES[dtype]), cast, ("copy_",), moved)


def swap_case(group: str, x: Operand) -> Benchmark:
    return Benchmark(f"cat swapped halves of {x}", group, maker(x), swap_halves, ("cat",), 2 * x.nbytes)


def stack_case(group: str, x: Operand, count: int) -> Benchmark:
    return Benchmark(f"stack {count} of {x}", group, maker(*[x] * count), stack, ("cat",), 2 * count * x.nbytes)


def roll_case(group: str, x: Operand, shifts: tuple, dims: tuple) -> Benchmark:
    return Benchmark(
        f"roll {x} by {shifts} on {dims}", group, _with(maker(x), shifts, dims), roll, ("roll",), 2 * x.nbytes
    )


def pointwise_case(group: str, overload: str, *operands: Operand, constants=()) -> Benchmark:
    """The result is as large as the first operand."""
    packet = overload.partition(".")[0]
    op = getattr(torch.ops.aten, packet)
    name = f"{packet} {', '.join(map(str, (*operands, *constants)))}"
    moved = operands[0].nbytes + sum(operand.nbytes for operand in operands)
    return Benchmark(name, group, _with(maker(*operands), *constants), lambda *args: op(*args), (overload,), moved)


def where_case(group: str, x: Operand) -> Benchmark:
    def make(device, small=False):
        scores = x.make(device, small)
        return scores[:1, :1] > 0, scores, scores.new_zeros(())

    return Benchmark(f"where {x} under a shared mask", group, make, torch.where, ("where.self",), 2 * x.nbytes)


HEADS, HIDDEN, IMAGES = bf16(8, 2048, 32, 128), bf16(16384, 4096), bf16(64, 256, 56, 56)
CASES = [
    *softmax_cases("model_ops", HIDDEN),
    *softmax_cases("model_ops", bf16(1204224, 49)),
    *cross_entropy_cases("model_ops", fp32(4096, 50257)),
    *cross_entropy_cases("model_ops", bf16(4096, 128256)),
    contiguous_case("model_ops", bf16(*HEADS.shape, layout=(0, 2, 1, 3))),
    contiguous_case("model_ops", bf16(*IMAGES.shape, layout="channels_last")),
    cast_case("model_ops", fp32(*HEADS.shape), "bf16"),
    swap_case("model_ops", HEADS),
    roll_case("model_ops", HEADS, (-3, -3), (1, 2)),
    pointwise_case("model_ops", "mul.Tensor", HEADS, bf16(1, 2048, 1, 128)),
]
OTHER_CASES = [
    softmax_cases("other", bf16(302592, 197))[1],
    softmax_cases("other", fp32(32768, 1024))[1],
    softmax_cases("other", bf16(256, 262144))[1],
    softmax_cases("other", fp32(16, 21, 256, 256), 1)[1],
    softmax_cases("other", bf16(8192, 4096), 0)[0],
    cross_entropy_cases("other", bf16(8192, 30522))[1],
    cross_entropy_cases("other", fp32(32768, 1000))[1],
    contiguous_case("other", bf16(128, 1024, 14, 14, layout="channels_last")),
    contiguous_case("other", fp32(128, 3, 224, 224, layout="channels_last")),
    contiguous_case("other", bf16(32768, 19, 24, layout=(0, 2, 1))),
    cast_case("other", HIDDEN, "fp32"),
    stack_case("other", bf16(128, 197, 12, 64, layout=(0, 2, 1, 3)), 3),
    stack_case("other", fp32(2048, 2049), 8),
    roll_case("other", bf16(16384, 4096), (1,), (1,)),
    pointwise_case("other", "gelu", HIDDEN),
    pointwise_case("other", "gelu_backward", HIDDEN, HIDDEN),
    pointwise_case("other", "silu", HIDDEN),
    pointwise_case("other", "silu_backward", HIDDEN, HIDDEN),
    pointwise_case("other", "threshold_backward", IMAGES, bf16(*IMAGES.shape, layout="channels_last"), constants=(0,)),
    pointwise_case("other", "pow.Tensor_Scalar", HIDDEN, constants=(3,)),
    where_case("other", bf16(4, 16, 1024, 1024)),
]
