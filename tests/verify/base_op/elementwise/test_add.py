"""add and add_, whose cases also cover the layouts of the pointwise engine."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.benchmark.case import Benchmark, Operand, bf16, fp16, fp32, maker
from tests.benchmark.tuning import shapes
from tests.verify.compare import (
    Case,
    assert_identical,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    default_dtype,
    each,
    error_of,
)
from tests.verify.huge_inputs import BYTES, HUGE_ROWS, HUGE_WIDTH
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, short_name, vector
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_dtypes, random_input, random_operand, random_shape
from tests.verify.reference import skip_if_float64
from xpu_extension import use_open_triton

pytestmark = pytest.mark.usefixtures("each_launcher")


def add(name, a, b, alpha=1, **marks):
    def call(a, b):
        return torch.add(a, b, alpha=alpha)

    return Case(f"add {name}", ("add.Tensor",), call, (a, b), exact=alpha == 1, **marks)


def add_(name, a, b, alpha=1, **marks):
    def call(a, b):
        return a.add_(b, alpha=alpha)

    return Case(f"add_ {name}", ("add_.Tensor",), call, (a, b), exact=alpha == 1, **marks)


def add_within(name, x, select):
    """add_ between the two views of one tensor that `select` returns."""
    return Case(f"add_ {name}", ("add_.Tensor",), lambda x: torch.Tensor.add_(*select(x)), (x,), exact=True)


def special_pairs(dtype, name="add"):
    """Every pair of awkward values, as a column and a row."""
    info = torch.finfo(dtype)
    values = [0.0, -0.0, 1.0, info.eps / 2, info.tiny, -info.tiny / 4, info.max, info.min, INF, -INF, NAN]

    def build(device):
        skip_if_float64(dtype)
        row = torch.tensor(values, dtype=dtype, device=device)
        return row[:, None], row

    return Case(
        f"{name} special values {short_name(dtype)}", (f"{name}.Tensor",), getattr(torch, name), build, exact=True
    )


def with_gradients(a, b, upstream):
    total = a + b
    return total, torch.autograd.grad(total, (a, b), upstream)


TYPES = [
    *(add(short_name(dtype), vector(dtype), vector(dtype)) for dtype in FLOATS + INTEGERS),
    *(
        add(f"{short_name(a)} + {short_name(b)}", vector(a), vector(b))
        for a, b in [
            (float32, bfloat16),
            (float16, bfloat16),
            (float16, float64),
            (int64, float32),
            (int32, bfloat16),
            (int8, float16),
            (uint8, int8),
            (int32, int64),
            (torch.bool, int8),
            (torch.bool, bfloat16),
        ]
    ),
    *(special_pairs(dtype) for dtype in FLOATS),
    add_("bf16 += fp32", vector(bfloat16), vector()),
    add_("fp32 += fp64", vector(), vector(float64)),
    add_("int8 += int64", vector(int8), vector(int64)),
    add_("bool", vector(torch.bool), vector(torch.bool)),
]

SCALARS = [
    add("bf16 + 1.5", vector(bfloat16), 1.5),
    add("bf16 + a number that bf16 cannot hold", vector(bfloat16), 0.3),
    add("fp16 + 3", vector(float16), 3),
    add("fp32 + 0.1", vector(), 0.1),
    add("fp32 + 1", vector(), 1),
    add("fp32 + True", vector(), True),
    add("fp32 + inf", vector(), INF),
    add("fp32 + nan", vector(), NAN),
    add("fp32 + 2e50", vector(), 2e50),
    add("fp64 + 2e50", vector(float64), 2e50),
    add("fp64 + 0.1", vector(float64), 0.1),
    add("int8 + 0.5", vector(int8), 0.5),
    add("int8 + 300", vector(int8), 300),
    add("uint8 + -1", vector(uint8), -1),
    add("int64 + 2**60 + 1", vector(int64), 2**60 + 1),
    add("bool + True", vector(torch.bool), True),
    add("bool + 2", vector(torch.bool), 2),
    add("number first", 0.3, vector(bfloat16)),
    add("0-d + number", Input((), bfloat16), 1.5),
    add("0-d + 0-d", Input((), bfloat16), Input((), float64)),
    add("bf16 + 0-d fp32", vector(bfloat16), Input(())),
    add("int8 + 0-d fp64", vector(int8), Input((), float64)),
    add("int8 + 0-d int64", vector(int8), Input((), int64)),
    add("bf16 + 0-d CPU fp32", vector(bfloat16), Input((), on_cpu=True)),
    add("0-d CPU fp32 + bf16", Input((), on_cpu=True), vector(bfloat16)),
    add("int8 + 0-d CPU fp64", vector(int8), Input((), float64, on_cpu=True)),
    add("int32 + 0-d CPU int64", vector(int32), Input((), int64, on_cpu=True, offset=3)),
    add("0-d + 0-d CPU", Input(()), Input((), float64, on_cpu=True)),
    add_("fp32 += 0.1", vector(), 0.1),
    add_("int64 += 1", Input((), int64), 1),
    add_("bf16 += 0-d CPU fp32", vector(bfloat16), Input((), on_cpu=True)),
]

ALPHAS = [
    *(add(f"alpha {short_name(dtype)}", vector(dtype), vector(dtype), alpha=-0.3) for dtype in FLOATS),
    add("alpha integer on fp32", vector(), vector(), alpha=3),
    add("alpha 0 times inf", vector(), vector(put=((5, INF),)), alpha=0),
    add("alpha 1e200", vector(float64), vector(float64), alpha=1e200),
    add("alpha wraps int8", vector(int8), vector(int8), alpha=-128),
    add("alpha past 2**53", vector(int64), vector(int64), alpha=2**53 + 1),
    add("alpha False", vector(torch.bool), vector(torch.bool), alpha=False),
    add("alpha 2 on bool", vector(torch.bool), vector(torch.bool), alpha=2),
    add("alpha on a number", vector(), 0.7, alpha=2.5),
    add("alpha after a 0-d CPU tensor", Input((), on_cpu=True), vector(), alpha=2.5),
    add_("alpha", vector(), vector(), alpha=-1e-3),
]

LAYOUTS = [
    *(add(f"flat {size}", Input((size,)), Input((size,)), edge=True) for size in (1, 3, 1023, 4096, 4097, 20011)),
    add("misaligned", vector(bfloat16, offset=1), vector(bfloat16, offset=3), edge=True),
    add("bias", Input((5, 13, 256), bfloat16), Input((256,), bfloat16)),
    add("bias of odd width", Input((37, 131)), Input((131,)), edge=True),
    add("bias of width 3", Input((2001, 3)), Input((3,))),
    add("bias first", Input((131,)), Input((37, 131))),
    add("column", Input((37, 131)), Input((37, 1)), edge=True),
    add("outer", Input((37, 1)), Input((1, 131))),
    add("one element", Input((37, 131)), Input((1, 1))),
    add("channel bias", Input((3, 10, 7, 9), float16), Input((1, 10, 1, 1), float16)),
    add("attention mask", Input((2, 3, 17, 17)), Input((2, 1, 1, 17))),
    add("alternating broadcasts", Input((2, 1, 3, 1, 2, 1, 5)), Input((3, 1, 2, 1, 3, 1))),
    add("second transposed", Input((67, 131)), Input((67, 131), order=TRANSPOSED), edge=True),
    add("first transposed", Input((128, 192), bfloat16, order=TRANSPOSED), Input((128, 192), bfloat16)),
    add("both transposed", Input((67, 131), order=TRANSPOSED), Input((67, 131), order=TRANSPOSED)),
    add("thin transposed", Input((2, 3001)), Input((2, 3001), order=TRANSPOSED), edge=True),
    add("batch transposed", Input((3, 35, 67)), Input((3, 35, 67), order=(0, 2, 1)), edge=True),
    add("three orders", Input((5, 6, 7, 9), order=(3, 1, 0, 2)), Input((5, 6, 7, 9), order=(2, 0, 3, 1))),
    add("channels_last + contiguous", Input((2, 10, 7, 9), order=CHANNELS_LAST), Input((2, 10, 7, 9))),
    add("channels_last + bias", Input((2, 10, 7, 9), order=CHANNELS_LAST), Input((10, 1, 1))),
    add("channels_last of one pixel", Input((2, 10, 1, 1), order=CHANNELS_LAST), Input((2, 10, 1, 1))),
    add("channels_last of one channel", Input((2, 1, 7, 9), order=CHANNELS_LAST), 1.5),
    add("every second column", Input((37, 65), steps=(1, 2)), Input((37, 65)), edge=True),
    add("padded rows", Input((37, 64), bfloat16, pad=1), Input((37, 64), bfloat16, pad=8)),
    add("expanded", Input((37, 65), steps=(0, 1)), Input((37, 65), steps=(1, 0))),
    add("all expanded", Input((37, 65), steps=(0, 0)), 1.5),
    add_("flat", Input((4097,)), Input((4097,)), edge=True),
    add_("bias", Input((37, 131)), Input((131,))),
    add_("every second column", Input((37, 65), steps=(1, 2), offset=1), Input((37, 65)), edge=True),
    add_("padded rows", Input((37, 64), bfloat16, pad=3, offset=5), 1.5),
    add_("transposed", Input((67, 131), order=TRANSPOSED), Input((67, 131)), edge=True),
    add_within("itself", Input((4097,)), lambda x: (x, x)),
    add_within("one half to the other", Input((2, 4097)), lambda x: (x[0], x[1])),
    add_within("odd columns to even", Input((37, 64)), lambda x: (x[:, ::2], x[:, 1::2])),
    add_within("right columns to left", Input((37, 64)), lambda x: (x[:, :32], x[:, 32:])),
    Case("add itself", ("add.Tensor",), lambda x: x + x, (vector(),), exact=True),
    Case("add windows", ("add.Tensor",), lambda x: x.unfold(0, 9, 2) + x[:9], (vector(),), exact=True),
    Case(
        "add gradients of a broadcast",
        ("add.Tensor", "sum.dim_IntList"),
        with_gradients,
        (Input((5, 37, 64), grad=True), Input((64,), grad=True), Input((5, 37, 64))),
    ),
]

LARGE = [
    add("large", Input((4096, 4096), bfloat16), Input((4096, 4096), bfloat16), gpu=True),
    add("large bias", Input((4096, 4096), bfloat16), Input((4096,), bfloat16), gpu=True),
    add("large mixed", Input((4096, 4096)), Input((4096, 4096), bfloat16), gpu=True),
    add("large transposed", Input((4096, 4096), bfloat16), Input((4096, 4096), bfloat16, order=TRANSPOSED), gpu=True),
    add("large channel bias", Input((16, 256, 56, 56), float16), Input((1, 256, 1, 1), float16), gpu=True),
    # More than 65,535 tiles along each axis in turn: the limit of a grid's second and third dimensions.
    add("tall transposed", Input((9_000_001, 2)), Input((9_000_001, 2), order=TRANSPOSED), gpu=True),
    add("wide transposed", Input((2, 9_000_001)), Input((2, 9_000_001), order=TRANSPOSED), gpu=True),
    add("many small transposes", Input((70_001, 9, 17)), Input((70_001, 9, 17), order=(0, 2, 1)), gpu=True),
    add_("large strided", Input((70_001, 131), steps=(1, 2)), Input((131,)), gpu=True),
]

CASES = TYPES + SCALARS + ALPHAS + LAYOUTS + LARGE

OPINFO = [OpInfo("add", "add.Tensor", (float32, bfloat16, int8), exact=True)]

GRADIENTS = [
    Case("add", ("add.Tensor",), lambda a, b: torch.add(a, b, alpha=-0.3), (leaf(3, 5), leaf(5))),
    Case("add_", ("add_.Tensor",), lambda a, b: a.clone().add_(b, alpha=2), (leaf(3, 5), leaf(5))),
]

HUGE = [
    Case("add flat", ("add.Tensor",), lambda x: x.view(-1)[1:] + x.view(-1)[:-1], BYTES),
    Case("add bias", ("add.Tensor",), lambda x: x + x[-1], BYTES),
    Case("add transposed", ("add.Tensor",), lambda x: x + x.view(HUGE_WIDTH, HUGE_ROWS).t(), BYTES),
    Case("add with only the output huge", ("add.Tensor",), lambda x: x.view(-1)[:HUGE_ROWS, None] + x[0], BYTES),
    Case("add of a few distant rows", ("add.Tensor",), lambda x: x[:: HUGE_ROWS - 1] + 1, BYTES),
    Case("add_ strided", ("add_.Tensor",), lambda x: x.clone()[:, ::2].add_(x[:, 1::2]), BYTES),
]

ALIGNED = Input((37, 768), bfloat16)
OFFSETS = {
    "add": lambda offset: add("", ALIGNED, Input(ALIGNED.shape, bfloat16, offset=offset)),
    "add_": lambda offset: add_("", Input(ALIGNED.shape, bfloat16, offset=offset), ALIGNED),
}

PLANNER_CALLS = [
    PlannerCall("add", lambda x, row: x + x),
    PlannerCall("add of a row", lambda x, row: x + row),
    PlannerCall("add of a scalar", lambda x, row: x + len(x)),
]


def random_add(rng):
    shape = random_shape(rng)
    a, b = (random_operand(rng, shape, dtype) for dtype in random_dtypes(rng))
    return add("", a, rng.choice([b] * 9 + [3, -0.75, True]), alpha=rng.choice((1, 1, 2)))


def random_add_(rng):
    shape = random_shape(rng)
    first, second = random_dtypes(rng)
    if not torch.can_cast(second, first):
        first, second = second, first
    return add_("", random_input(rng, shape, first, expand=False), random_operand(rng, shape, second))


RANDOM = {random_add: 12, random_add_: 12}


def plus(a, b):
    return a + b


def add_in_place(a, b):
    return a.add_(b)


def add_benchmark(group: str, a: Operand, b: Operand, in_place=False) -> Benchmark:
    """The result has the shape and dtype of `a`."""
    op, sign, run = ("add_", "+=", add_in_place) if in_place else ("add", "+", plus)
    return Benchmark(f"{op} {a} {sign} {b}", group, maker(a, b), run, (f"{op}.Tensor",), 2 * a.nbytes + b.nbytes)


BENCHMARKS = [
    add_benchmark("core", bf16(8192, 8192), bf16(8192, 8192)),
    add_benchmark("core", bf16(16384, 4096), bf16(4096)),
    add_benchmark("core", fp32(8192, 4096), bf16(8192, 4096)),
    add_benchmark("core", bf16(8192, 8192), bf16(8192, 8192, layout="transposed")),
    add_benchmark("core", fp16(32, 256, 64, 64), fp16(1, 256, 1, 1)),
    add_benchmark("other", bf16(8191, 5003), bf16(5003)),
    add_benchmark("other", fp16(128, 96, 56, 56, layout="channels_last"), fp16(1, 96, 1, 1)),
    add_benchmark("other", fp32(16, 1024, 1536), bf16(16, 1024, 1536), in_place=True),
    add_benchmark("other", bf16(2048, 768), bf16(2048, 768)),
]


def survey(rng):
    images = shapes.images(rng, "channels_last")
    return [add_benchmark("", Operand(images.dtype, images.shape), images)]


def sweeps():
    from tests.benchmark.tuning import candidates

    return map(candidates.pointwise_sweep, BENCHMARKS[:6])


@each(
    [
        add("shapes that do not broadcast", Input((3, 4)), Input((5,))),
        add("empty shapes that do not broadcast", Input((0, 4)), Input((5,))),
        add("float alpha on integers", vector(int32), vector(int32), alpha=0.5),
        add("alpha 1.0 on integers", vector(int32), vector(int32), alpha=1.0),
        add("bool alpha on floats", vector(), vector(), alpha=True),
        add("complex alpha on floats", vector(), vector(), alpha=1j),
        add("alpha past int8", vector(int8), vector(int8), alpha=300),
        add("alpha past fp32", vector(), vector(), alpha=1e300),
        add("fp8", vector(torch.float8_e5m2), vector()),
        add("a CPU vector", vector(), vector(on_cpu=True), gpu=True),
        add("a CPU vector of one element", vector(), Input((1,), on_cpu=True), gpu=True),
        add_("into a 0-d CPU tensor", Input((), on_cpu=True), Input(()), gpu=True),
        add_("that would grow", Input((4,)), Input((3, 4))),
        add_("that would gain a dim", Input((4,)), Input((1, 4))),
        add_("float into int", vector(int64), vector()),
        add_("float number into int", vector(int64), 0.5),
        add_("int into bool", vector(torch.bool), 1),
        add_("into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))),
        add_within("shifted by one", vector(), lambda x: (x[1:], x[:-1])),
        add_within("its transpose", Input((8, 8)), lambda x: (x, x.t())),
        add_within("its own row", Input((8, 8)), lambda x: (x, x[0])),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        add("alpha past fp16", vector(float16), vector(float16, std=0.01), alpha=1e5),
        add("negative alpha on uint8", vector(uint8), vector(uint8), alpha=-1),
        add("infinite alpha", vector(), vector(), alpha=float("inf")),
    ]
)
def test_alpha_has_natives_range(case, device):
    check_served_or_rejected(case, device)


@each([add("vectors", Input((0,)), Input((0,))), add("broadcast", Input((3, 0, 5)), Input((5,), float64))])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each(
    [
        add("tensors", vector(complex64), vector(complex64), alpha=2j),
        add("real + complex number", vector(), 1j),
        add("complex + number", vector(complex64), 2),
        add_("complex += real", vector(complex64), vector()),
    ]
)
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


@each([add("bf16 + number", Input((0,), bfloat16), 1.5), add("0-d + number", Input((), complex64), 1.5)])
def test_a_number_keeps_its_weak_type_in_a_fallback(case, device):
    check_declined(case, device, "empty tensor" if case.args[0].shape else "complex dtype")


def test_pytorch_resolves_a_lazy_view_with_a_copy_first(block, device):
    a, b, z = (vector(dtype).build(device) for dtype in (float32, float32, complex64))
    with block() as report:
        ours = a + b._neg_view(), z + z.conj()
    assert report.hits == {"add.Tensor": 1}
    assert report.fallbacks == {
        ("copy_", "lazily negated, conjugated or zero tensor"): 2,
        ("add.Tensor", "complex dtype"): 1,
    }
    assert_identical(ours, (a - b, z + z.conj()))


def test_sparse_tensors_get_natives_result(device):
    dense = torch.eye(5, device=device)
    sparse = dense.to_sparse()
    with use_open_triton(device=device.type):
        results = dense + sparse, (sparse + sparse).to_dense()
    assert all(torch.equal(result, 2 * dense) for result in results)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_tensors_get_natives_error(device):
    quantised = torch.quantize_per_tensor(torch.ones(4, device=device), 0.1, 0, torch.quint8)
    with use_open_triton(device=device.type) as report:
        error = error_of(torch.add, (quantised, quantised))
    assert error == error_of(torch.add, (quantised, quantised))
    assert not report.hits


def test_a_cached_plan_takes_each_calls_scalars(device):
    for number, alpha in [(1, 1), (0, 2), (16, 1), (2**40, -1), (0.5, 1), (-2.5, 0.25), (True, 1)]:
        check(add("number", vector(), number, alpha), device)
    for _ in range(2):
        check(add("0-d CPU tensor", vector(), Input((), on_cpu=True)), device)


def test_a_cached_plan_checks_each_calls_alpha(device):
    check(add("in range", vector(int8), vector(int8), alpha=127), device)
    check_rejected(add("out of range", vector(int8), vector(int8), alpha=128), device)


def test_a_cached_plan_checks_each_calls_overlap(device):
    x = Input((128,))
    check(add_within("apart", x, lambda x: (x[:64], x[64:])), device)
    check_rejected(add_within("overlapping", x, lambda x: (x[:64], x[32:96])), device)


def test_a_number_and_a_0d_tensor_do_not_share_a_plan(device):
    for other in (0.5, Input((), float64, on_cpu=True), 0.5):
        check(add("promotion", vector(int8), other), device)


@pytest.mark.parametrize("dtype", [float64, bfloat16], ids=str)
def test_promotion_follows_the_default_dtype(dtype, device):
    for default in (float32, dtype, float32):
        with default_dtype(default):
            check(add("int + float", vector(int8), 0.5), device)
