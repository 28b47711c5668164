"""sub, mul and neg. Add's cases cover the layouts of the engine that they share."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import QUERIES, bf16, pointwise_benchmark
from tests.verify.base_op.elementwise.test_add import special_pairs
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES
from tests.verify.inputs import FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, listed, short_name, vector
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_operand, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")


def binary(op, name, a, b, gpu=False, edge=False, **options):
    """`op` is sub, mul, div, or the name of an in-place form."""

    def call(a, b):
        return getattr(torch.Tensor if op.endswith("_") else torch, op)(a, b, **options)

    return Case(
        f"{op} {name}", (f"{op}.Tensor",), call, (a, b), exact=not options and "div" not in op, gpu=gpu, edge=edge
    )


def neg(name, x, **marks):
    return Case(f"neg {name}", ("neg",), torch.neg, (x,), exact=True, **marks)


SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, INF, -INF, NAN]

MATRIX, TRANSPOSE = Input((67, 131)), Input((67, 131), order=TRANSPOSED)
COLUMNS = Input((37, 65), steps=(1, 2), offset=1)

SUB_AND_MUL = [
    *(
        binary(op, short_name(dtype), vector(dtype), vector(dtype))
        for op in ("sub", "mul")
        for dtype in (*FLOATS, int64, uint8)
    ),
    *(special_pairs(dtype, op) for op in ("sub", "mul") for dtype in (float32, bfloat16)),
    binary("sub", "uint8 - int8", vector(uint8), vector(int8)),
    binary("sub", "bf16 - 0.3", vector(bfloat16), 0.3),
    binary("sub", "number first", 0.3, vector(bfloat16)),
    binary("sub", "alpha", vector(), vector(), alpha=-0.3),
    binary("sub", "alpha on integers", vector(int64), vector(int64), alpha=2**53 + 1),
    binary("sub", "transposed", MATRIX, TRANSPOSE, edge=True),
    binary("sub_", "every second column", COLUMNS, Input((65,))),
    binary("sub_", "alpha", vector(), vector(), alpha=1e-3),
    binary("mul", "bool", vector(torch.bool), vector(torch.bool)),
    binary("mul", "by a mask", vector(bfloat16, put=((slice(9), INF),)), vector(torch.bool)),
    binary("mul", "bf16 * 0.3", vector(bfloat16), 0.3),
    binary("mul", "fp16 * a number past fp16", vector(float16, std=1e-3), 1e5),
    binary("mul", "fp64 * 2e50", vector(float64), 2e50),
    binary("mul", "int8 * 0.5", vector(int8), 0.5),
    binary("mul", "bf16 * 0-d fp32", vector(bfloat16), Input(())),
    binary("mul", "0-d CPU fp32 * bf16", Input((), on_cpu=True), vector(bfloat16)),
    binary("mul", "by a row", Input((37, 131), bfloat16), Input((131,)), edge=True),
    binary("mul_", "every second column", COLUMNS, 0.3, edge=True),
    binary("mul_", "bf16 *= fp32", vector(bfloat16), vector()),
    binary("mul", "large", Input((4096, 4096), bfloat16), Input((4096, 4096), bfloat16), gpu=True),
]

NEG = [
    *(neg(short_name(dtype), listed(SPECIAL_VALUES, dtype)) for dtype in (float32, bfloat16, float64)),
    *(neg(short_name(dtype), vector(dtype, put=((0, torch.iinfo(dtype).min),))) for dtype in (int64, uint8)),
    neg("half of each head", Input((2, 3, 17, 16), bfloat16, order=(0, 2, 1, 3), pad=16, offset=16), edge=True),
]

CASES = SUB_AND_MUL + NEG

OPINFO = [
    OpInfo("sub", "sub.Tensor", (float32,), exact=True, values_only=True),
    OpInfo("mul", "mul.Tensor", (bfloat16,), exact=True, values_only=True),
    OpInfo("neg", "neg", (int8,), exact=True, values_only=True),
]

GRADIENTS = [
    Case("sub", ("sub.Tensor",), lambda a, b: torch.sub(a, b, alpha=-0.3), (leaf(3, 5), leaf(5))),
    Case("mul", ("mul.Tensor", "mul_.Tensor"), lambda a, b: (a * b).mul_(b), (leaf(3, 5), leaf(3, 5))),
]

HUGE = [Case("mul by a row", ("mul.Tensor",), lambda x: x * x[-1], BYTES)]


def random_arithmetic(rng):
    shape = random_shape(rng)
    a, b = (random_operand(rng, shape, dtype) for dtype in rng.choices(rng.choice([FLOATS, INTEGERS[:-1]]), k=2))
    return binary(rng.choice(("sub", "mul")), "", a, rng.choice([b] * 4 + [3]))


RANDOM = {random_arithmetic: 3}

BENCHMARKS = [pointwise_benchmark("model_ops", "mul.Tensor", QUERIES, bf16(1, 2048, 1, 128))]

IN_PLACE = ("sub_", "mul_")


def shifted(op):
    return Case(f"{op} shifted by one", (f"{op}.Tensor",), lambda x: getattr(x[1:], op)(x[:-1]), (vector(),))


@each(
    [
        *(binary(op, "shapes that do not broadcast", Input((3, 4)), Input((5,))) for op in ("sub", "mul")),
        *(binary(op, "into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))) for op in IN_PLACE),
        *(binary(op, "float into int", vector(int32), 0.5) for op in IN_PLACE),
        *(shifted(op) for op in IN_PLACE),
        binary("sub", "bools", vector(torch.bool), vector(torch.bool)),
        binary("sub", "a bool from floats", vector(), vector(torch.bool)),
        binary("sub", "True from floats", vector(), True),
        binary("sub", "float alpha on integers", vector(int32), vector(int32), alpha=0.5),
        binary("sub", "alpha past int8", vector(int8), vector(int8), alpha=300),
        binary("sub", "alpha whose negative is past int8", vector(int8), vector(int8), alpha=-128),
        binary("mul", "a CPU vector", vector(), vector(on_cpu=True), gpu=True),
        neg("bool", vector(torch.bool)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        *(binary(op, "empty", Input((3, 0, 5)), Input((5,))) for op in ("sub", "mul", *IN_PLACE)),
        neg("empty", Input((3, 0))),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([binary(op, "complex", vector(complex64), 2) for op in ("sub", "mul", *IN_PLACE)])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")
