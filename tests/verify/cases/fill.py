"""Cases for fill_ and zero_, and the factories that call them."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.verify.cases.add import INF, NAN, vector
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, TRANSPOSED, Input, short_name


def fill(name, x, value, **marks):
    overload = "fill_.Tensor" if isinstance(value, Input) else "fill_.Scalar"
    return Case(f"fill_ {name}", (overload,), torch.Tensor.fill_, (x, value), exact=True, **marks)


def zero(name, x, call=torch.Tensor.zero_, **marks):
    return Case(f"zero_ {name}", ("zero_",), call, (x,), exact=True, **marks)


VALUES = [
    fill(f"{short_name(dtype)} with {value}", vector(dtype), value)
    for dtype, values in [
        (float32, (0.1, -0.0, NAN, -INF, 3, True)),
        (bfloat16, (0.3,)),
        (float16, (0.3, 65504.0, INF)),
        (float64, (0.1, 2e300)),
        (int64, (2**62 + 1, -(2**63))),
        (int8, (-128, -2.7)),
        (uint8, (255, -1)),
        (torch.bool, (True, False, 0.5)),
    ]
    for value in values
]

TENSORS = [
    fill("with a tensor", vector(), Input((), offset=1)),
    fill("bf16 with an fp32 tensor", vector(bfloat16), Input(())),
    fill("int32 with an int8 tensor", vector(int32), Input((), int8)),
    fill("with a CPU tensor", vector(), Input((), float64, on_cpu=True)),
]

LAYOUTS = [
    fill("0-d", Input(()), 1.5),
    fill("padded rows", Input((37, 64), bfloat16, pad=3, offset=5), 1.5, edge=True),
    fill("expanded", Input((37, 65), steps=(0, 2)), 1.5),
    *(zero(short_name(dtype), vector(dtype, put=((5, 1),))) for dtype in (bfloat16, int64, torch.bool)),
    zero("over nan and inf", vector(put=((0, NAN), (1, -INF)))),
    zero("every second column", Input((37, 65), steps=(1, 2), offset=1), edge=True),
    zero("transposed", Input((67, 131), order=TRANSPOSED, pad=1)),
    zero("all expanded", Input((37, 65), steps=(0, 0), offset=1)),
    zero("for zeros", vector(), lambda x: torch.zeros(37, 131, device=x.device)),
    zero("for new_zeros", vector(bfloat16), lambda x: x.new_zeros(5, 3)),
    zero("for zeros_like", Input((2, 10, 7, 9), order=CHANNELS_LAST), torch.zeros_like),
    Case("fill_ for full_like", ("fill_.Scalar",), torch.full_like, (vector(), 0.1), exact=True),
    zero("large", Input((4096, 4097), bfloat16), gpu=True),
]

CASES = VALUES + TENSORS + LAYOUTS
