"""The kernels behind `linear_cross_entropy`, against their decompositions."""

import torch
from torch import bfloat16, float16, float32, float64, int64

from tests.benchmark.case import Benchmark, bf16
from tests.verify.compare import Case
from tests.verify.inputs import INF, NAN, TRANSPOSED, Input, short_name
from xpu_extension import use_open_triton
from xpu_extension._runtime import blocks

ops = torch.ops.xpu_extension


def natively_outside_a_block(op):
    """On a GPU these ops need no block, and would be compared with themselves."""

    def call(*args):
        if blocks.current().backend is not None:
            return op(*args)
        with use_open_triton(False):
            return op(*args)

    return call


@natively_outside_a_block
def in_place(logits, *rest):
    return ops.cross_entropy_in_place(logits, *rest), logits


def chunk(name, shape=(5, 136), dtype=float32, *, classes=131, logits=None, weighted=False, trains=True, **options):
    marks = {mark: options.pop(mark) for mark in ("gpu", "edge") if mark in options}
    numbers = {"smoothing": None, "scale": 1.0, "softcap": None} | options
    args = (
        Input(shape, dtype, **{"std": 3.0, **(logits or {})}),
        Input(shape[:1], int64, classes=classes, put=((0, -100), (-1, classes - 1))),
        Input((classes,), dtype, mean=2, std=0.5) if weighted else None,
        Input(shape[:1], torch.promote_types(dtype, float32)) if trains else None,
    )
    return Case(
        f"in place {name}", ("cross_entropy_in_place",), in_place, (*args, classes, -100, *numbers.values()), **marks
    )


def scaled(dtype, result):
    args = Input((9, 131), dtype), Input((), torch.promote_types(dtype, float32)), result
    name = f"scaled gradient {short_name(dtype)} to {short_name(result)}"
    return Case(name, ("scaled_gradient",), natively_outside_a_block(ops.scaled_gradient), args)


EVERYTHING = {"weighted": True, "smoothing": 0.1, "scale": 0.5, "softcap": 4.0}
CASES = [
    *(chunk(short_name(dtype), dtype=dtype) for dtype in (float32, bfloat16, float16, float64)),
    *(
        chunk(f"with everything {short_name(dtype)}", dtype=dtype, edge=True, **EVERYTHING)
        for dtype in (float32, bfloat16)
    ),
    chunk("smoothed", smoothing=0.2, edge=True),
    chunk("without a gradient", trains=False),
    chunk("smoothed without a gradient", trains=False, smoothing=0.2),
    chunk("a negative scale", scale=-2.0),
    chunk("a cap of 1 on far logits", logits={"put": (((1, 3), 2000), ((2,), -100))}, softcap=1.0),
    chunk("far logits", logits={"mean": 2000}, smoothing=0.1),
    chunk("masked classes", logits={"put": (((slice(None), slice(0, 64)), -INF),)}, classes=131),
    chunk("a NaN", logits={"put": (((2, 7), NAN),)}),
    chunk("transposed", logits={"order": TRANSPOSED}),
    chunk("one class", (3, 8), classes=1),
    chunk("several steps", (2, 20000), classes=19999, edge=True),
    chunk("a vocabulary", (256, 50264), bfloat16, classes=50257, gpu=True),
    scaled(float32, bfloat16),
    scaled(bfloat16, bfloat16),
    scaled(float64, float64),
]

LOGITS = bf16(2048, 151936)


def make(device, small=False):
    logits = LOGITS.make(device, small)
    rows, classes = logits.shape
    return logits, torch.randint(classes, (rows,), device=device), torch.ones(rows, device=device)


def losses_and_gradient(logits, target, grad):
    with torch.enable_grad():
        losses = torch.nn.functional.cross_entropy(
            (leaf := logits.detach().requires_grad_()).float(), target, reduction="none"
        )
    return losses.detach(), logits.copy_(*torch.autograd.grad(losses, leaf, grad))


def fused(logits, target, grad):
    return ops.cross_entropy_in_place(logits, target, None, grad, logits.shape[1], -100, None, 1.0, None), logits


BENCHMARKS = [
    Benchmark(
        f"cross_entropy_in_place {LOGITS}",
        "other",
        make,
        losses_and_gradient,
        ("cross_entropy_in_place",),
        2 * LOGITS.nbytes,
        fused,
    )
]
