"""Cases for sub, mul and the divisions. Those of add cover the layouts of the engine that they share."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from tests.verify.cases.add import INF, NAN, special_pairs, vector
from tests.verify.compare import Case
from tests.verify.inputs import FLOATS, TRANSPOSED, Input, short_name, whole_storage
from tests.verify.reference import skip_if_float64

ROUNDED = ("trunc", "floor")


def binary(op, name, a, b, gpu=False, edge=False, **options):
    """`op` is sub, mul, div, or the name of an in-place form."""

    def call(a, b):
        return getattr(torch.Tensor if op.endswith("_") else torch, op)(a, b, **options)

    return Case(
        f"{op} {name}", (f"{op}.Tensor",), call, (a, b), exact=not options and "div" not in op, gpu=gpu, edge=edge
    )


def division(name, overload, call, a, b, **marks):
    """A case whose divisor has no integer zero, which is an error on the CPU and undefined on a GPU."""

    def build(device):
        dividend, divisor = (arg.build(device) if isinstance(arg, Input) else arg for arg in (a, b))
        if isinstance(divisor, torch.Tensor) and not divisor.is_floating_point():
            storage = whole_storage(divisor)
            storage.masked_fill_(storage == 0, 1)
        return dividend, divisor

    return Case(name, (overload,), call, build, **marks)


def divide(mode, name, a, b, in_place=False, **marks):
    op, function = ("div_", torch.Tensor.div_) if in_place else ("div", torch.div)
    if mode is None:
        return division(f"{op} {name}", f"{op}.Tensor", function, a, b, **marks)
    return division(
        f"{op} {mode} {name}", f"{op}.Tensor_mode", lambda a, b: function(a, b, rounding_mode=mode), a, b, **marks
    )


def signed_pairs(mode, dtype):
    """Every pair of signs, zeros, exact multiples and near misses: 1 // 0.1 is 9."""
    values = [-7, -6, -1, 1, 2, 3, 100]
    if dtype.is_floating_point:
        values += [0.0, -0.0, 0.1, -0.1, INF, -INF, NAN]

    def build(device):
        skip_if_float64(dtype)
        row = torch.tensor(values, dtype=dtype, device=device)
        return row.repeat_interleave(len(row)), row.repeat(len(row))

    def call(a, b):
        return torch.div(a, b, rounding_mode=mode)

    return Case(f"div {mode} signs {short_name(dtype)}", ("div.Tensor_mode",), call, build, exact=True)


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

DIVISIONS = [
    *(divide(None, short_name(dtype), vector(dtype), vector(dtype), exact=True) for dtype in (*FLOATS, int64)),
    *(special_pairs(dtype, "div") for dtype in (float32, float64)),
    divide(None, "bool", vector(torch.bool), vector(torch.bool)),
    divide(None, "bf16 / 0.3", vector(bfloat16), 0.3),
    divide(None, "fp16 / a number past fp16", vector(float16, std=1e3), 1e5),
    divide(None, "int8 / 300", vector(int8), 300),
    divide(None, "fp32 / 0", vector(put=((0, 0.0),)), 0),
    divide(None, "0-d CPU fp32 / bf16", Input((), on_cpu=True), vector(bfloat16)),
    divide(None, "transposed", MATRIX, TRANSPOSE, edge=True),
    divide(None, "every second column", COLUMNS, 3, in_place=True),
    *(
        divide(mode, short_name(dtype), vector(dtype, std=10.0), vector(dtype))
        for mode in ROUNDED
        for dtype in (float32, bfloat16, float64, int8, uint8)
    ),
    *(signed_pairs(mode, dtype) for mode in (None, *ROUNDED) for dtype in (float32, int32)),
    *(divide(mode, "int64 by int8", vector(int64), vector(int8), edge=True) for mode in ROUNDED),
    divide("floor", "quotients past 2**24", vector(std=1e12), vector(mean=5.0)),
    divide("floor", "float by int", vector(std=1000.0), vector(int8)),
    divide("floor", "int by 2.5", vector(int8), 2.5),
    divide("trunc", "by -3", vector(int32), -3, in_place=True),
    division("floor_divide", "floor_divide", torch.floor_divide, vector(float16, std=10.0), vector(float16, mean=5.0)),
    division("floor_divide by 2", "floor_divide", lambda a, b: a // b, vector(int64), 2),
    division("floor_divide_", "floor_divide_.Tensor", torch.Tensor.floor_divide_, vector(int32), vector(int8)),
]

CASES = SUB_AND_MUL + DIVISIONS
