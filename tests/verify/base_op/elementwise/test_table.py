"""The table of scalar functions, and the ops beside it. Add's cases cover the layouts of the engine that they share."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import HIDDEN, Benchmark, bf16, fp32, maker, pointwise_benchmark
from tests.verify.compare import (
    Case,
    assert_identical,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    each,
)
from tests.verify.inputs import CHANNELS_LAST, INF, NAN, TRANSPOSED, Input, leaf, listed, short_name, vector
from tests.verify.op_rows import OpInfo

aten = torch.ops.aten
BOOL = torch.bool
COUNT = 1024
SPECIAL_VALUES = [0.0, -0.0, 1e-40, 0.3, 0.5, 1.0, -1.0, -2.5, INF, -INF, NAN]


def op_of(overload):
    packet, _, variant = overload.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def direct(overload, name, *args, exact=False, gpu=False, **kwargs):
    call = functools.partial(op_of(overload), **kwargs)
    return Case(f"{overload} {name}", (overload,), call, args, exact=exact, gpu=gpu)


def operands(count, dtype):
    """Random values that start with every combination of the special ones. Three take turns at being special."""
    if dtype.is_floating_point:
        special = SPECIAL_VALUES
    else:
        special = [False, True] if dtype == BOOL else [0, 1, 7, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    combinations = list(itertools.product(special if count < 3 else special[::2], repeat=count))
    columns = [torch.tensor(column, dtype=dtype) for column in zip(*combinations, strict=True)]
    return [Input((COUNT,), dtype, std=2.0, put=((slice(len(column)), column),)) for column in columns]


def in_place_form(overload):
    packet, dot, variant = overload.partition(".")
    return f"{packet}_{dot}{variant}"


def table(overloads, tensors, dtypes, *numbers, in_place=True, **options):
    """The in-place form takes the first dtype, and so a kernel that is compiled already."""
    for overload in overloads.split():
        forms = [(overload, dtype) for dtype in dtypes] + [(in_place_form(overload), dtypes[0])] * in_place
        for form, dtype in forms:
            name = " ".join([short_name(dtype), *map(str, numbers)])
            yield direct(form, name, *operands(tensors, dtype), *numbers, **options)


def at(overload, name, values, *rest, dtype=float32, **options):
    return direct(overload, f"{name} {short_name(dtype)}", listed(values, dtype), *rest, **options)


def mask(*shape, **options):
    return Input(shape or (1031,), BOOL, **options)


def host(value, dtype=float32):
    return Input((), dtype, put=(((), value),), on_cpu=True)


COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
EXACT = {"exact": True}
TWO, THREE = (float32, bfloat16), (float32, bfloat16, float64)
VALUES = [
    *table(" ".join(f"{op}.Tensor" for op in COMPARISONS), 2, (float32, uint8), **EXACT),
    *table(" ".join(f"{op}.Scalar" for op in COMPARISONS), 1, (bfloat16,), 0.3, **EXACT),
    *table("isnan isposinf isneginf", 1, (bfloat16, int64), in_place=False, **EXACT),
    *table("logical_and logical_or logical_xor", 2, (BOOL, float32), **EXACT),
    *table("logical_not", 1, (BOOL, float16), **EXACT),
    *table("bitwise_not", 1, (BOOL, uint8, int64), **EXACT),
    *table("abs", 1, (float32, int8, uint8), **EXACT),
    *table("sign sgn", 1, (bfloat16, int64, uint8, BOOL), **EXACT),
    *table("maximum minimum", 2, (float32, float64, int64, uint8, BOOL), in_place=False, **EXACT),
    *table("floor ceil round trunc", 1, (float32, float64, int64), **EXACT),
    *table("clamp", 1, (bfloat16, int64), -1, 7, **EXACT),
    *table("clamp_min clamp_max", 1, (bfloat16,), 0.7, **EXACT),
    *table("clamp.Tensor", 3, (float32, int8), **EXACT),
    *table("clamp_min.Tensor clamp_max.Tensor", 2, (float32,), **EXACT),
    *table("lerp.Tensor", 3, TWO),
    *table("lerp.Scalar", 2, TWO, 0.7),
    *table("addcmul", 3, (*TWO, int32), value=3),
    *table("addcdiv", 3, TWO, value=-0.3),
    *table("sqrt reciprocal exp exp2 expm1 log log2 log1p erf sin cos tanh mish", 1, THREE),
    *table("elu", 1, THREE, 1.7, 1.05, 0.6),
    *table("softplus", 1, THREE, 1.7, 3, in_place=False),
    *table("softplus_backward", 2, THREE, 1.7, 3, in_place=False),
    *table("tanh_backward mish_backward", 2, THREE, in_place=False),
    *table("pow.Tensor_Tensor", 2, (float32,), in_place=False),
    *table("neg_ rsqrt_", 1, (float32,), in_place=False),
    direct("gelu_", "tanh", vector(bfloat16), approximate="tanh"),
    direct("pow_.Tensor", "bf16", vector(bfloat16, mean=3.0, std=0.5), vector(bfloat16)),
    *(direct("pow_.Scalar", f"** {exponent}", vector(), exponent) for exponent in (0, 2, 5)),
    direct("pow.Scalar", "of a transpose", 10000, Input((37, 65), order=TRANSPOSED)),
    direct("pow.Scalar", "of integers", 2.0, vector(int64, classes=9)),
    direct("pow.Scalar", "that bf16 rounds", 1.003, vector(bfloat16, std=30.0), **EXACT),
    *(
        direct(
            "elu_backward",
            f"{is_result} {short_name(dtype)}",
            vector(dtype),
            1.7,
            1.05,
            0.6,
            is_result,
            vector(dtype, put=((slice(9), 0.0),)),
        )
        for is_result in (False, True)
        for dtype in TWO
    ),
    at("round", "halves", [-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388609.0], **EXACT),
    *(at(op, "of huge angles", [1e5, -1e9, 1e30]) for op in ("sin", "cos")),
    *(
        at(op, "far from zero", [15.0, 25.0, 100.0, 1e30], dtype=dtype)
        for op in ("mish", "softplus", "tanh", "erf")
        for dtype in TWO
    ),
    *(direct("mish_backward", f"at {x}", vector(), vector(mean=x)) for x in (-30.0, 19.0, 1e30)),
    *(direct(op, "near zero", vector(std=1e-5)) for op in ("expm1", "log1p", "tanh", "elu", "mish")),
    *(direct(op, "below zero", vector(mean=-30.0)) for op in ("softplus", "mish")),
]

IMAGES = (2, 10, 7, 9)
PROMOTION = [
    direct("gt.Scalar", "that fp16 rounds to infinity", listed([65504.0, INF], float16), 1e6),
    direct("eq.Scalar", "that uint8 wraps", listed([255, 1], uint8), -1),
    direct("lt.Scalar", "past 2**53", listed([2**60, 2**60 + 1], int64), 2**60 + 1),
    direct("le.Scalar", "of integers and a float", listed([0, 1], int32), 0.5),
    direct("eq.Scalar", "in fp64", listed([0.1, 0.1 + 1e-12], float64), 0.1),
    direct("ge.Tensor", "of a host tensor that bf16 rounds", host(0.3), listed([0.298, 0.3, 0.303], bfloat16)),
    direct("lt.Tensor", "of signed and unsigned", vector(int8), vector(uint8)),
    direct("lt_.Tensor", "of integers and floats", vector(int32, classes=2), vector()),
    direct("gt.Tensor", "broadcast and transposed", Input((37, 65), bfloat16, order=TRANSPOSED), Input((37, 1))),
    direct("ne.Scalar", "of one pixel", Input((2, 10, 1, 1), order=CHANNELS_LAST), 0),
    direct("logical_and", "of mixed layouts", mask(37, 65, order=TRANSPOSED), Input((65,), int64, classes=2)),
    direct("maximum", "of a host tensor", vector(int32, classes=9), host(3.5), **EXACT),
    direct("exp", "of integers", Input((5, 6, 7), int8, order=(2, 1, 0), steps=(1, 0, 1), classes=9)),
    direct("sqrt", "of bool", mask()),
    direct("clamp", "of integers by a float", Input((37, 65), int32, order=TRANSPOSED, classes=9), 2.5, 6, **EXACT),
    direct("clamp", "of bool by an integer", mask(), None, 0, **EXACT),
    direct("clamp", "from below", vector(bfloat16), 0.7, **EXACT),
    direct("clamp", "with crossed limits", vector(bfloat16), 1, -1, **EXACT),
    direct("clamp", "with a limit of nan", vector(bfloat16), 0, NAN),
    direct("clamp_min", "with a limit of nan", vector(bfloat16), NAN),
    direct("clamp.Tensor", "from above by a wider row", Input((37, 65), bfloat16), None, Input((65,)), **EXACT),
    direct("lerp.Tensor", "by a host tensor", vector(bfloat16), vector(bfloat16), host(0.25, float64)),
    direct("addcmul", "of mixed dtypes", vector(), vector(bfloat16), Input(())),
    direct("addcmul_", "by a host tensor", vector(), vector(), host(0.3)),
    direct("addcdiv", "of integers by floats", vector(int8), vector(int8), vector(mean=5.0)),
]

SCORES = Input((2, 3, 4, 4), bfloat16)
MASKS = [
    *(
        direct(form, "under a shared mask", SCORES, mask(2, 1, 1, 4), -INF, **EXACT)
        for form in ("masked_fill.Scalar", "masked_fill_.Scalar")
    ),
    *(
        direct(form, name, SCORES, mask(4, 4), value, **EXACT)
        for form in ("masked_fill.Tensor", "masked_fill_.Tensor")
        for name, value in {"on the device": Input((), bfloat16), "on the host": host(0.3, bfloat16)}.items()
    ),
    direct("masked_fill.Scalar", "that grows", Input((65,), int64), mask(37, 1), 2**60 + 1, **EXACT),
    direct("masked_fill.Scalar", "channels_last", Input(IMAGES, order=CHANNELS_LAST), mask(*IMAGES), 0.3, **EXACT),
    direct("masked_fill.Scalar", "of bool", mask(), mask(), 0.5, **EXACT),
    direct("masked_fill_.Scalar", "every second column", Input((37, 65), steps=(1, 2)), mask(37, 65), 2, **EXACT),
    direct(
        "masked_fill.Scalar", "large", Input((8, 12, 512, 512), bfloat16), mask(8, 1, 512, 512), -1e9, gpu=True, **EXACT
    ),
    direct("native_dropout_backward", "bf16", operands(1, bfloat16)[0], mask(COUNT), 1 / 0.9),
    direct("native_dropout_backward", "transposed", Input((37, 65), order=TRANSPOSED), mask(37, 65), 2.0),
    direct("native_dropout_backward", "channels_last", Input(IMAGES, order=CHANNELS_LAST), mask(*IMAGES), 2.0),
    direct("mse_loss_backward", "none", Input((37, 65)), Input((37, 65), order=TRANSPOSED), Input((65,)), 0),
    direct("mse_loss_backward", "mean", Input((), bfloat16), vector(bfloat16), vector(bfloat16), 1),
    direct("mse_loss_backward", "sum", Input(()), vector(), vector(), 2),
]

CASES = VALUES + PROMOTION + MASKS

OPINFO = [
    OpInfo("tanh", "tanh", (float32,), values_only=True),
    OpInfo("nn.functional.elu", "elu", (float32,), values_only=True),
    OpInfo("nn.functional.celu", "elu", (float32,), values_only=True),
]

GRADIENTS = [
    Case("tanh", ("tanh", "tanh_backward"), torch.tanh, (leaf(15),)),
    Case("softplus", ("softplus", "softplus_backward"), F.softplus, (leaf(15),)),
    Case("mish", ("mish", "mish_backward"), F.mish, (leaf(15),)),
    Case("selu_", ("elu_", "elu_backward"), lambda x: F.selu_(x.clone()), (leaf(15),)),
    Case("abs", ("abs", "sgn"), torch.abs, (leaf(15),)),
    Case("clamp", ("clamp", "where.self"), lambda x: x.clamp(-0.5, 0.5), (leaf(15),)),
    Case("masked_fill", ("masked_fill.Scalar",), lambda x, mask: x.masked_fill(mask, 2), (leaf(15), mask(15))),
]


def masked_fill(scores, mask):
    return scores.masked_fill(mask, -INF)


def sigmoid_of_a_slice(x):
    return x[:, : x.shape[1] // 2].sigmoid()


def is_positive(x):
    return x > 0


def masked_fill_benchmark(x, shared):
    def make(device, small=False):
        return x.make(device, small), shared.make(device, small) > 0

    name = f"masked_fill {x} by {'x'.join(map(str, shared.shape))}"
    return Benchmark(name, "tail", make, masked_fill, ("masked_fill.Scalar",), 2 * x.nbytes + math.prod(shared.shape))


BENCHMARKS = [
    masked_fill_benchmark(bf16(24, 12, 512, 512), bf16(24, 1, 512, 512)),
    Benchmark(
        f"sigmoid of a slice {HIDDEN}",
        "tail",
        maker(bf16(16384, 8192)),
        sigmoid_of_a_slice,
        ("sigmoid",),
        2 * HIDDEN.nbytes,
    ),
    pointwise_benchmark("other", "tanh", HIDDEN),
    pointwise_benchmark("other", "mish", HIDDEN),
    Benchmark(f"gt {HIDDEN}, 0", "other", maker(HIDDEN), is_positive, ("gt.Scalar",), 3 * HIDDEN.nbytes // 2),
    pointwise_benchmark("other", "sin", fp32(*HIDDEN.shape)),
]


def survey(rng):
    from tests.benchmark.tuning import shapes

    ops = ["abs", "erf", "exp", "expm1", "log", "log1p", "sqrt", "reciprocal", "sin", "tanh", "softplus", "elu", "mish"]
    return [pointwise_benchmark("", rng.choice(ops), shapes.matrix(rng))]


def sweeps():
    from tests.benchmark.tuning import candidates

    return [candidates.linear_sweep(case) for case in BENCHMARKS]


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=short_name)
@pytest.mark.parametrize("op", ["exp", "expm1", "tanh", "erf", "sigmoid", "softplus", "elu", "mish"])
def test_a_cheaper_form_is_within_an_ulp_at_every_magnitude(op, dtype, block, device):
    """Relative to each element, which the accuracy rule is not. The interpreter takes one value in 17."""
    x = torch.arange(-(2**15), 2**15, 17 if device.type == "cpu" else 1, dtype=torch.int16).view(dtype)
    with block(strict=True) as report:
        ours = getattr(aten, op)(x.to(device))
    assert report.hits[op] == 1
    info, expected = torch.finfo(dtype), getattr(aten, op)(x.double()).to(dtype)
    # Under the least normal number, or times it in fp32's case, an exponential has few digits left.
    torch.testing.assert_close(
        ours.cpu(), expected, rtol=info.eps, atol=max(info.tiny * info.eps, 1e-36), equal_nan=True
    )


@pytest.mark.parametrize(
    "op", ["abs", "sign", "floor", "ceil", "round", "trunc", "sqrt", "expm1", "log1p", "erf", "sin", "tanh", "mish"]
)
def test_zeros_have_pytorchs_sign(op, block, device):
    x = listed([0.0, -0.0], bfloat16).build(device)
    with block() as report:
        ours = getattr(aten, op)(x)
    assert report.hits[op] == 1
    assert_identical(ours, getattr(aten, op)(x))


EXPANDED = Input((3, 4), steps=(0, 1))


@each(
    [
        direct("lt.Tensor", "of shapes that do not broadcast", Input((3, 4)), Input((5,))),
        direct("lt.Tensor", "of complex numbers", vector(complex64), vector()),
        direct("eq_.Tensor", "that would grow", Input((4,)), Input((3, 4))),
        direct("bitwise_not", "of floats", vector()),
        direct("floor", "of bool", mask()),
        direct("exp_", "of integers", vector(int32)),
        direct("tanh_", "of an expanded tensor", EXPANDED),
        *(direct(op, "of integers", vector(int32)) for op in ("softplus", "elu", "mish")),
        direct("softplus", "with a beta past fp32", vector(), 1e40),
        direct("elu_backward", "from the result of a negative alpha", vector(), -1, 1, 1, True, vector()),
        direct("clamp", "without limits", vector()),
        direct("clamp.Tensor", "without limits", vector()),
        direct("clamp", "past fp32", vector(), 0, 1e40),
        direct("clamp_", "of integers by a float", vector(int32), 0.5),
        direct("clamp_min_.Tensor", "of integers by floats", vector(int32), vector()),
        direct("lerp.Scalar", "of mixed dtypes", vector(), vector(bfloat16), 0.5),
        direct("lerp.Tensor", "by a wider weight", vector(bfloat16), vector(bfloat16), vector()),
        direct("addcmul", "of bool", mask(), mask(), mask()),
        direct("addcdiv", "of integers", vector(), vector(int32), vector(int32)),
        direct("pow_.Scalar", "of integers to a float", vector(int32), 0.5),
        direct("masked_fill.Scalar", "by uint8", vector(), vector(uint8), 0),
        direct("masked_fill.Scalar", "past fp16", vector(float16), mask(), -1e9),
        direct("masked_fill.Tensor", "past fp16", vector(float16), mask(), Input((), mean=1e9)),
        direct("masked_fill.Tensor", "with a vector", vector(), mask(), vector()),
        direct("masked_fill_.Scalar", "that would grow", Input((4,)), mask(3, 4), 0),
        direct("masked_fill.Scalar", "by a host mask", vector(), mask(on_cpu=True), 0, gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_a_limit_past_fp16_is_refused_only_where_pytorch_rounds_it(device):
    check_served_or_rejected(direct("clamp", "", vector(float16), 0, 1e6), device)


DECLINED = {
    "empty tensor": [direct("eq.Scalar", "empty", Input((3, 0)), 1)],
    "complex dtype": [direct("eq.Scalar", "with a complex number", vector(), 1j)],
    "native is faster": [
        direct("pow.Tensor_Tensor", "of integers", vector(int32), vector(int32, classes=9)),
        direct("pow.Tensor_Tensor", "to a host tensor", vector(), host(2.0), gpu=True),
    ],
    "scalar out of range": [direct("clamp", "with a lone limit of nan", vector(), NAN)],
    "value of a wider dtype": [direct("masked_fill.Tensor", "fp32 into bf16", vector(bfloat16), mask(), Input(()))],
}
REASONS = {case.name: reason for reason, cases in DECLINED.items() for case in cases}


@each([case for cases in DECLINED.values() for case in cases])
def test_falls_back(case, device):
    check_declined(case, device, REASONS[case.name], strict=REASONS[case.name] != "complex dtype")


@pytest.mark.usefixtures("each_launcher")
def test_a_cached_plan_takes_each_calls_numbers(device):
    for number in (0.3, -1.5, 2, True):
        check(direct("gt.Scalar", "", vector(bfloat16), number), device)
        check(direct("clamp", "", vector(bfloat16), None, number, **EXACT), device)
        check(direct("clamp", "", vector(bfloat16), number, None, **EXACT), device)
        check(direct("masked_fill.Scalar", "", SCORES, mask(2, 1, 1, 4), number, **EXACT), device)
    check_rejected(direct("masked_fill.Scalar", "", SCORES, mask(2, 1, 1, 4), 1e40), device)
