"""Cases for neg, rsqrt, pow and where. Those of add cover the layouts of the engine that they share."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.verify.cases.add import INF, NAN, vector
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, FLOATS, TRANSPOSED, Input, listed, short_name

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, INF, -INF, NAN]
SPECIAL_EXPONENTS = (0, 1, 2, 3, 0.5, -0.5, -1, -2)
POSITIVE = {"mean": 3.0, "std": 0.5}


def neg(name, x, **marks):
    return Case(f"neg {name}", ("neg",), torch.neg, (x,), exact=True, **marks)


def rsqrt(name, x, **marks):
    return Case(f"rsqrt {name}", ("rsqrt",), torch.rsqrt, (x,), **marks)


def power(name, x, exponent, **marks):
    return Case(f"pow {name} ** {exponent}", ("pow.Tensor_Scalar",), torch.pow, (x, exponent), **marks)


def where(name, condition, a, b, **marks):
    return Case(f"where {name}", ("where.self",), torch.where, (condition, a, b), exact=True, **marks)


def mask(*shape, **options):
    return Input(shape, torch.bool, **options)


NEG = [
    *(neg(short_name(dtype), listed(SPECIAL_VALUES, dtype)) for dtype in (float32, bfloat16, float64)),
    *(neg(short_name(dtype), vector(dtype, put=((0, torch.iinfo(dtype).min),))) for dtype in (int64, uint8)),
    neg("half of each head", Input((2, 3, 17, 16), bfloat16, order=(0, 2, 1, 3), pad=16, offset=16), edge=True),
]

RSQRT = [
    *(rsqrt(short_name(dtype), vector(dtype, **POSITIVE)) for dtype in FLOATS),
    *(rsqrt(f"special values {short_name(dtype)}", listed(SPECIAL_VALUES, dtype)) for dtype in (float32, float64)),
    *(
        rsqrt(f"denormal {short_name(dtype)}", listed([torch.finfo(dtype).tiny / n for n in (2, 3, 7, 16, 50)], dtype))
        for dtype in FLOATS
    ),
    *(rsqrt(short_name(dtype), vector(dtype)) for dtype in (int32, torch.bool)),
    rsqrt("strided transpose", Input((37, 65), order=TRANSPOSED, steps=(2, 1), **POSITIVE)),
]

POW = [
    *(power("fp32", vector(**POSITIVE), exponent) for exponent in (*SPECIAL_EXPONENTS, 4, 1.7, -0.3, 25.5, 2.0, True)),
    *(
        power("special values", listed(SPECIAL_VALUES), exponent)
        for exponent in (*SPECIAL_EXPONENTS, 4, 5, -3, -4, 1.7, -0.3, INF, -INF, NAN)
    ),
    *(power("bf16", vector(bfloat16), exponent) for exponent in (2, 3.0, 5)),
    *(power("fp16", vector(float16, **POSITIVE), exponent) for exponent in (-2, 1.5)),
    *(power("fp64", vector(float64, **POSITIVE), exponent) for exponent in (0.5, 0.1)),
    power("fp64 of either sign", vector(float64), 7),
    power("near one", vector(mean=1.0, std=1e-4), 1000),
    power("huge", vector(mean=1e30, std=1e29), 1.25),
    *(power("denormal", listed([1e-39, 3e-40, 7e-41]), exponent) for exponent in (0.5, -0.5, 0.25)),
    *(power("int64", vector(int64), exponent) for exponent in (0, 2, 3, 13)),
    power("int8", vector(int8), 5),
    *(power("int8", vector(int8), exponent) for exponent in (2.0, -1.0)),
    power("bool", vector(torch.bool), 2),
    power("channels_last", Input((2, 10, 7, 9), order=CHANNELS_LAST), 2),
    power("expanded integers", Input((5, 6, 7), int8, order=(2, 1, 0), steps=(1, 0, 1)), 2.0),
    power("large", Input((4096, 4096)), 2, gpu=True),
]

WHERE = [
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

CASES = NEG + RSQRT + POW + WHERE
