"""where. Add's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import Benchmark, Operand, bf16
from tests.verify.base_op.elementwise.test_arithmetic import SPECIAL_VALUES
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.inputs import INF, TRANSPOSED, Input, leaf, listed, short_name, vector
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_dtypes, random_operand, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")


def where(name, condition, a, b, **marks):
    return Case(f"where {name}", ("where.self",), torch.where, (condition, a, b), exact=True, **marks)


def mask(*shape, **options):
    return Input(shape, torch.bool, **options)


CASES = [
    *(
        where(short_name(dtype), mask(1031), vector(dtype), vector(dtype))
        for dtype in (float32, bfloat16, float64, int64, torch.bool)
    ),
    *(
        where(f"{short_name(a)} or {short_name(b)}", mask(1031), vector(a), vector(b))
        for a, b in [(float16, bfloat16), (int64, float32), (uint8, int8)]
    ),
    where("special values", mask(45), listed(SPECIAL_VALUES * 5), listed(SPECIAL_VALUES[::-1] * 5)),
    where("a number", mask(1031), vector(bfloat16), 0.3),
    where("two numbers", mask(1031), 1, -INF),
    where("bf16 or 0-d fp32", mask(1031), vector(bfloat16), Input(())),
    where("a 0-d CPU tensor", mask(1031), Input((), float64, on_cpu=True), vector(bfloat16)),
    where("a 0-d condition", mask(), vector(), vector()),
    where("a 0-d CPU condition", mask(on_cpu=True), vector(), vector()),
    where("a causal mask", mask(1, 1, 17, 17, pad=15), Input((2, 3, 17, 17), bfloat16), Input((), bfloat16), edge=True),
    where("three broadcasts", mask(5, 1, 1), Input((6, 1)), Input((7,))),
    where("a transposed condition", mask(67, 131, order=TRANSPOSED), Input((67, 131)), Input((67, 131)), edge=True),
    where("one side transposed", mask(131), Input((67, 131), order=TRANSPOSED), Input((67, 131))),
    where("promoted and expanded", mask(65), Input((37, 65), bfloat16, steps=(0, 1)), Input((37, 65), order=(1, 0))),
    where("large", mask(1024, 1024), Input((2, 12, 1024, 1024), bfloat16), Input((), bfloat16), gpu=True),
]

OPINFO = [OpInfo("where", "where.self", (float32,), exact=True, thinned=True)]

GRADIENTS = [Case("where", ("where.self",), lambda a, b: torch.where(a > b, a, b), (leaf(15), leaf(15)))]


def random_where(rng):
    shape = random_shape(rng)
    return where("", *(random_operand(rng, shape, dtype) for dtype in (torch.bool, *random_dtypes(rng))))


RANDOM = {random_where: 2}


def where_benchmark(group: str, x: Operand) -> Benchmark:
    def make(device, small=False):
        scores = x.make(device, small)
        return scores[:1, :1] > 0, scores, scores.new_zeros(())

    return Benchmark(f"where {x} under a shared mask", group, make, torch.where, ("where.self",), 2 * x.nbytes)


BENCHMARKS = [where_benchmark("other", bf16(4, 16, 1024, 1024))]


@each(
    [
        where("a float condition", vector(), vector(), vector()),
        where("an integer condition", vector(int32), vector(), vector()),
        where("shapes that do not broadcast", mask(3), Input((4,)), Input((4,))),
        where("a CPU vector", mask(1031), vector(), vector(on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([where("empty", mask(3, 1), Input((3, 0)), Input(()))])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([where("complex", mask(1031), vector(complex64), vector())])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


@pytest.mark.filterwarnings("ignore:.*uint8 condition")
def test_a_uint8_condition_gets_natives_result(block, device):
    args = [arg.build(device) for arg in (vector(uint8, classes=3), vector(), vector())]
    with block() as report:
        ours = torch.where(*args)
    assert [overload for overload, _ in report.fallbacks] == ["where.self"], "only PyTorch's kernel gives the warning"
    assert torch.equal(ours, torch.where(args[0] != 0, *args[1:]))
