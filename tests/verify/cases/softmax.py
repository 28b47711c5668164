"""Cases for softmax, log_softmax and their backwards. They share kernels, so most layouts go to one of the two."""

import torch
from torch import bfloat16, float16, float32, float64

from tests.verify.cases.add import INF, NAN
from tests.verify.compare import Case, gradients
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, TRANSPOSED, Input, optional_leaf, short_name

PLAIN, LOG = BOTH = "softmax", "log_softmax"
HITS = {op: (f"_{op}", f"_{op}_backward_data") for op in BOTH}


def softmax(op, name, shape, dtype=float32, *, dim=-1, result=None, x=DENSE, upstream=DENSE, **marks):
    """Both passes. The two tensors are given as options for `Input`, and `result` is the `dtype` argument."""

    def call(x, result, upstream):
        y = getattr(torch, op)(x, dim, dtype=result)
        return y, gradients(y, (x,), upstream)

    args = optional_leaf(shape, dtype, x), result, Input(shape, result or dtype, **upstream)
    return Case(f"{op} {name}", HITS[op], call, args, **marks)


def sized(op, shape, dtype=float32, dim=-1, **marks):
    return softmax(op, f"{shape} {short_name(dtype)} over {dim}", shape, dtype, dim=dim, **marks)


def backward(op, name, upstream, y, dim=-1, dtype=None):
    """The backward op on its own, which may be given any `y`."""
    overload = HITS[op][1]
    return Case(f"{op} backward {name}", (overload,), getattr(torch, overload), (upstream, y, dim, dtype or y.dtype))


def awkward_rows(op, rows, width, dtype=float32, dim=-1):
    """Rows of special values among ordinary ones. The lowest value goes apart, since it dwarfs every error."""
    most, whole, lowest = slice(width - 3), slice(None), torch.finfo(dtype).min
    masked = [(0, most, -INF), (1, slice(3, None), -INF), (2, whole, -INF), (3, most, -INF), (3, 0, NAN)]
    peaked = [(4, width // 2, INF), (5, width - 1, NAN), (6, width - 1, 200.0), (7, 0, 200.0)]
    shape = (width, rows) if dim == 0 else (rows, width)
    for name, values in [
        ("inf and nan", masked + peaked),
        ("the lowest value", [(0, most, lowest), (1, whole, lowest)]),
    ]:
        put = tuple(((column, row) if dim == 0 else (row, column), value) for row, column, value in values)
        yield softmax(op, f"{shape} {short_name(dtype)} with {name}", shape, dtype, dim=dim, x={"put": put})


# Below 2**16 elements, narrow rows all take one plain kind of tile.
SMALL, IN_PARTS, PEELED, WIDE = (19, 100), (1341, 49), (67, 1001), (2, 16_501)

WIDTHS = [
    *(sized(op, (19, 128), dtype) for op, dtype in zip(BOTH * 2, FLOATS, strict=True)),
    *(sized(op, shape) for op in BOTH for shape in [SMALL, WIDE]),
    sized(PLAIN, ()),
    *(sized(PLAIN, shape, edge=True) for shape in [(5, 1), (67, 7)]),
    sized(PLAIN, IN_PARTS, bfloat16, edge=True),
    sized(LOG, (335, 197)),
    sized(LOG, (22_001, 3)),
    sized(PLAIN, (513, 128), bfloat16),
    sized(PLAIN, PEELED, float16, edge=True),
    sized(LOG, (11, 5001), bfloat16, edge=True),
    sized(PLAIN, (2, 16_384), bfloat16),
    sized(LOG, (3, 8201), edge=True),
    sized(LOG, (2, 50_257), bfloat16, edge=True),
    sized(PLAIN, (2, 8201), float64),
    sized(PLAIN, (1, 2**18), bfloat16),
]

DIMS = [
    sized(PLAIN, (30, 5, 440), bfloat16, dim=1),
    *(sized(op, (100, 67), dim=0, edge=True) for op in BOTH),
    sized(PLAIN, (3, 21, 8, 16), bfloat16, dim=1),
    sized(LOG, (31, 2, 3), dim=-2),
    sized(PLAIN, (5001, 3), dim=0, edge=True),
    sized(PLAIN, (5, 1, 33), dim=1),
    sized(PLAIN, (19, 100, 1), dim=1),
]

# On a GPU, fp16 to fp32 is one op, `half_to_float`. Any other pair is a cast first.
RESULTS = [
    *(softmax(op, "fp16 to fp32", SMALL, float16, result=float32) for op in BOTH),
    softmax(PLAIN, "wide fp16 to fp32", WIDE, float16, result=float32),
    softmax(LOG, "odd fp16 to fp32", PEELED, float16, result=float32),
    softmax(LOG, "columns of fp16 to fp32", (100, 67), float16, dim=0, result=float32),
    softmax(PLAIN, "bf16 to fp32", SMALL, bfloat16, result=float32),
]

LAYOUTS = [
    softmax(PLAIN, "transposed input", SMALL, x={"order": TRANSPOSED}, edge=True),
    softmax(PLAIN, "transposed gradient", SMALL, upstream={"order": TRANSPOSED}),
    softmax(LOG, "gradient of a sum", SMALL, upstream={"steps": (0, 0)}),
    softmax(PLAIN, "expanded rows", SMALL, x={"steps": (0, 1)}, upstream={"steps": (0, 1)}),
    softmax(PLAIN, "every second column", SMALL, x={"steps": (1, 2)}, upstream={"steps": (2, 1)}),
    softmax(PLAIN, "misaligned", PEELED, bfloat16, x={"offset": 1}, upstream={"offset": 5}, edge=True),
    softmax(PLAIN, "heads and queries swapped", (2, 3, 5, 64), x={"order": (0, 2, 1, 3)}),
    softmax(LOG, "channels_last", (2, 21, 7, 9), dim=1, x={"order": CHANNELS_LAST}, upstream={"order": CHANNELS_LAST}),
    softmax(LOG, "wide and misaligned", WIDE, x={"offset": 1, "pad": 2}, upstream={"steps": (0, 0)}),
    softmax(PLAIN, "wide and transposed", WIDE, x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}),
    backward(PLAIN, "of a transposed result", Input(SMALL), Input(SMALL, order=TRANSPOSED)),
    backward(LOG, "of a strided result", Input((100, 67)), Input((100, 67), steps=(2, 3), mean=-4.0), dim=0),
]

VALUES = [
    *(case for op in BOTH for case in awkward_rows(op, *SMALL)),
    *awkward_rows(PLAIN, *IN_PARTS, bfloat16),
    *awkward_rows(PLAIN, *PEELED, float16),
    *awkward_rows(LOG, 9, WIDE[1]),
    *awkward_rows(PLAIN, 9, 5001, dim=0),
    *(
        softmax(op, f"{shape} with mean {mean}", shape, x={"mean": mean})
        for op in BOTH
        for shape, mean in [(SMALL, 1e4), (SMALL, -1e4), (WIDE, -1e4)]
    ),
    *(softmax(op, "deviation 30", (67, 100), x={"std": 30.0}) for op in BOTH),
    *(softmax(op, "nan in one gradient", SMALL, upstream={"put": (((18, 99), NAN),)}) for op in BOTH),
]

LARGE = [
    sized(PLAIN, (4096, 4096), bfloat16, gpu=True),
    sized(PLAIN, (300_001, 49), bfloat16, gpu=True),
    sized(LOG, (301, 50_257), gpu=True),
    sized(PLAIN, (150, 128_256), bfloat16, gpu=True),
    sized(LOG, (8, 21, 256, 256), dim=1, gpu=True),
]

CASES = WIDTHS + DIMS + RESULTS + LAYOUTS + VALUES + LARGE
