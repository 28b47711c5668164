"""Cases for add and add_."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, TRANSPOSED, Input, short_name
from tests.verify.reference import skip_if_float64

NAN, INF = float("nan"), float("inf")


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


def vector(dtype=float32, **options):
    return Input((1031,), dtype, **options)


def with_gradients(a, b, upstream):
    total = a + b
    return total, torch.autograd.grad(total, (a, b), upstream)


DTYPES = [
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

CASES = DTYPES + SCALARS + ALPHAS + LAYOUTS + LARGE
