"""Cases for the ops behind `fuse`. Outside a block they run composed of ATen ops in fp32, which is the baseline."""

from torch import bfloat16, float16, float32, float64

from tests.verify.cases.add import NAN
from tests.verify.compare import Case, gradients
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, TRANSPOSED, Input, optional_leaf, short_name
from xpu_extension._custom_ops.activation import Form, activation
from xpu_extension._custom_ops.norms import channels_last_norm, row_norm

FROZEN, FP32, LAST = {"grad": False}, {"dtype": float32}, {"order": CHANNELS_LAST}
FORMS = Form("linear", 1.702), Form("cubic", 1.5957691216057308, 0.07135481627260025), Form("normal")


def _both_passes(op, name, function, tensors, upstream, result, **marks):
    def call(upstream, result, *tensors):
        y = function(*tensors, result)
        return y, gradients(y, tensors, upstream)

    return Case(f"{op} {name}", (op, f"{op}_backward"), call, (upstream, result, *tensors), **marks)


def gated(name, form, shape=(37, 131), dtype=float32, *, result=None, x=DENSE, up=DENSE, upstream=DENSE, **marks):
    tensors = optional_leaf(shape, dtype, {"std": 3.0, **x}), optional_leaf(shape, dtype, up)
    upstream, result = Input(shape, result or dtype, **upstream), result or dtype

    def function(x, up, result):
        return activation(x, up, form, result)

    return _both_passes("fused_activation", f"{form.name} {name}", function, tensors, upstream, result, **marks)


def _norm(
    op, norm, name, shape, dtype, dim, options, result=None, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks
):
    tensors = optional_leaf(shape, dtype, x), *(optional_leaf((shape[dim],), dtype, one) for one in (weight, bias))
    upstream, result = Input(shape, result or dtype, **upstream), result or dtype

    def function(x, weight, bias, result):
        return norm(x, weight, bias, 1e-5, result, *options)

    return _both_passes(op, f"{name} {shape} {short_name(dtype)}", function, tensors, upstream, result, **marks)


def rows(name, shape, dtype=float32, dim=1, centre=False, plus_one=False, **options):
    return _norm("fused_norm", row_norm, name, shape, dtype, dim, (dim, centre, plus_one), **options)


def images(name, shape, groups, dtype=float32, x=DENSE, upstream=None, **options):
    last = {"order": (0, *range(2, len(shape)), 1)}
    layouts = {"x": last | x, "upstream": last if upstream is None else upstream}
    return _norm("channels_last_norm", channels_last_norm, name, shape, dtype, 1, (groups,), **layouts, **options)


SMALL = (3, 24, 7, 9)
CASES = [
    *(gated(short_name(dtype), form, dtype=dtype) for form in FORMS for dtype in (float32, bfloat16)),
    *(gated("alone", form, dtype=float16, up=None) for form in FORMS),
    gated("float64", FORMS[1], dtype=float64),
    gated("bf16 to fp32", FORMS[1], dtype=bfloat16, result=float32, up=None),
    gated("halves of rows", FORMS[0], x={"pad": 131}, up={"pad": 131, "offset": 131}, edge=True),
    gated("transposed gradient", FORMS[0], upstream={"order": TRANSPOSED}),
    gated("gradient of a sum", FORMS[0], x=FROZEN, upstream={"steps": (0, 0)}),
    gated("large", FORMS[0], (4096, 4096), bfloat16, gpu=True),
    *(rows("rms", (37, 768), dtype, bias=None) for dtype in FLOATS),
    rows("1 + weight", (37, 768), bfloat16, plus_one=True, bias=None),
    rows("centred, odd", (19, 1001), centre=True, edge=True),
    rows("no parameters", (37, 100), centre=True, weight=None, bias=None),
    rows("frozen input", (37, 100), x=FROZEN),
    rows("fp32 weight and result", (19, 1001), bfloat16, result=float32, weight=FP32, bias=None),
    rows("half weight and result", (19, 1001), result=bfloat16, weight={"dtype": bfloat16}, bias=None),
    rows("transposed heads", (2, 4, 9, 64), bfloat16, 3, x={"order": (0, 2, 1, 3)}, bias=None),
    rows("channels first", (2, 96, 7, 9), centre=True, edge=True),
    rows("channels first on channels_last", (2, 96, 7, 9), bfloat16, centre=True, x=LAST, upstream=LAST),
    rows("many channels first", (1, 1100, 8, 8), bfloat16, centre=True),
    rows("wide", (2, 33001), bfloat16, result=float32, weight=FP32, bias=None),
    rows("large", (4096, 4096), bfloat16, result=float32, weight=FP32, bias=None, gpu=True),
    rows("large, channels first", (8, 256, 64, 64), bfloat16, centre=True, gpu=True),
    *(images("groups", SMALL, 4, dtype, edge=dtype == float32) for dtype in FLOATS),
    images("instances", SMALL, 24),
    images("one group", (2, 136, 20, 21), 1, bfloat16),
    images("odd channels, several stretches", (2, 10, 67, 69), 2, edge=True),
    images("volumes", (2, 8, 3, 5, 7), 2),
    images("no parameters", SMALL, 4, weight=None, bias=None),
    images("frozen input", SMALL, 4, x=FROZEN),
    images("frozen parameters", SMALL, 4, weight=FROZEN, bias=FROZEN),
    images("fp32 result", SMALL, 4, bfloat16, result=float32, weight=FP32, bias=FP32),
    images("contiguous gradient", SMALL, 4, upstream=DENSE),
    images("gradient of a sum", (2, 8, 40, 40), 2, upstream={"steps": (0, 0, 0, 0)}),
    images("mean 100, deviation 0.01", (20, 24, 7, 9), 4, x={"mean": 100.0, "std": 0.01}),
    images("fp16 whose squares overflow", SMALL, 4, float16, x={"std": 1000.0}),
    images("nan in one group", SMALL, 4, x={"put": (((1, 4, 2, 3), NAN),)}),
    images("large", (32, 256, 56, 56), 32, bfloat16, gpu=True),
    images("large planes", (1, 128, 512, 512), 32, gpu=True),
    images("small planes", (64, 2048, 7, 7), 32, bfloat16, gpu=True),
]
