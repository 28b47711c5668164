"""Nearest and linear resizing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import bf16, fp32
from tests.verify import windows
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.inputs import Input, leaf
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.windows import LAST

NEAREST, BILINEAR = "upsample_nearest2d", "upsample_bilinear2d"
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
STEMS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
SHAPE = (2, 3, 4, 5)
aten = torch.ops.aten


def overload_of(mode, rank):
    return f"{STEMS.get(mode, f'upsample_{mode}')}{rank}d"


def resizing(mode, to, align_corners=None):
    """`to` is a tuple of sizes or a scale factor."""
    target = {"size" if isinstance(to, tuple) else "scale_factor": to}
    return lambda x: F.interpolate(x, mode=mode, align_corners=align_corners, **target)


def resize(name, mode, x, to, align_corners=None, **options):
    overload, forward = overload_of(mode, len(x.shape) - 2), resizing(mode, to, align_corners)
    return windows.both_passes(f"{mode} {name}", overload, forward, x, **options)


CASES = [
    *(
        case
        for mode in (*STEMS, "bilinear")
        for case in (
            resize("x2", mode, Input(SHAPE, bfloat16), 2),
            resize("uneven channels_last", mode, Input((2, 8, 4, 5), **LAST), (6, 7), edge=True),
            resize("by 1.5 of odd sizes", mode, Input((1, 3, 3, 5)), 1.5),
            resize("shrinking", mode, Input((1, 2, 7, 8), float64), (3, 2)),
        )
    ),
    *(resize("1-D", mode, Input((2, 3, 5), float16), (12,)) for mode in (*STEMS, "linear")),
    *(resize("3-D", mode, Input((1, 2, 2, 3, 2), order=(0, 2, 3, 4, 1)), (4, 2, 3)) for mode in (*STEMS, "trilinear")),
    resize("of a strided input", "nearest", Input(SHAPE, steps=(1, 2, 1, 2), offset=1), (4, 10), upstream=LAST),
    resize("to the same size", "nearest", Input(SHAPE), (4, 5)),
    resize("x16", "nearest", Input((1, 2, 1, 2)), 16),
    resize("with aligned corners", "bilinear", Input(SHAPE), 2, True),
    resize("with aligned corners, from and to one", "bilinear", Input((1, 2, 1, 4)), (3, 1), True),
    resize("from 1x1", "bilinear", Input((1, 3, 1, 1)), (3, 19), edge=True),
    resize("with an expanded gradient", "bilinear", Input((1, 2, 3, 3)), 2, upstream={"steps": (0, 0, 0, 0)}),
    Case("nearest forward", (NEAREST,), resizing("nearest", (9, 13)), (Input(SHAPE, float16),), exact=True),
    *(
        resize(f"from {size} to {to}, where rounding decides", mode, Input((1, 2, size, size)), (to, to))
        for mode in STEMS
        for size, to in ((26, 44), (14, 46), (6, 21))
    ),
    resize("x3", "nearest", Input((1, 2, 41, 7)), 3),
    resize("of feature maps", "nearest", Input((8, 64, 64, 64), bfloat16), 2, gpu=True),
    resize("of large odd images", "bilinear", Input((4, 21, 65, 67)), (513, 400), gpu=True),
    resize("of a decoder", "bilinear", Input((8, 64, 64, 64), bfloat16, **LAST), 2, gpu=True),
]


def reached(sample):
    return overload_of(sample.kwargs["mode"], sample.input.dim() - 2)


OPINFO = [
    OpInfo(f"nn.functional.interpolate {mode}", reached, (float32,), exact=mode == "nearest", thinned=True)
    for mode in ("nearest", "linear")
]
GRADIENTS = [
    Case(mode, (overload, f"{overload}_backward"), resizing(mode, (3, 4)), (leaf(1, 1, 2, 2),))
    for mode, overload in (("nearest", NEAREST), ("bilinear", BILINEAR))
]
OFFSETS = {"nearest": lambda offset: resize("", "nearest", Input((1, 4, 2, 2), offset=offset, **LAST), 2)}
HUGE = [windows.far_apart("nearest", NEAREST, resizing("nearest", 2))]
PLANNER_CALLS = [PlannerCall("nearest", lambda x, row: F.interpolate(x[:, None], scale_factor=2))]


def random_resize(rng):
    x, upstream = windows.random_images(rng, sides=(2, 4, 8))
    mode, to = rng.choice((*STEMS, "bilinear")), rng.choice((0.5, 2, (7, 3), (5, 11)))
    return resize(f"to {to} of {x}", mode, x, to, rng.random() < 0.5 if mode == "bilinear" else None, upstream=upstream)


RANDOM = {random_resize: 1}


def benchmark(group, mode, x, factor):
    forward, overload = resizing(mode, factor), overload_of(mode, 2)
    return windows.window_benchmark(f"{mode} x{factor}", group, overload, forward, x, lambda n: int(n * factor))


BENCHMARKS = [
    benchmark("conv", "bilinear", fp32(32, 64, 128, 128), 2),
    benchmark("conv", "nearest", bf16(16, 256, 64, 64), 2),
    benchmark("other", "bilinear", bf16(32, 64, 128, 128, layout="channels_last"), 2),
    benchmark("other", "bilinear", fp32(16, 21, 64, 64), 8),
]


def survey(rng):
    return [
        benchmark("", mode, windows.random_batch(rng), rng.choice((0.5, 1.5, 2, 3, 4)))
        for mode in ("nearest", "bilinear")
    ]


def sweeps():
    forward, backward = [(1, 16, 128), (1, 8, 256), (2, 8, 128), (4, 4, 128)], [(1, 4, 256), (1, 8, 256), (1, 8, 512)]
    yield windows.window_sweep(BENCHMARKS[0], {4: forward, 16: [*backward, (1, 16, 128)]})
    forward, backward = [(2, 16, 128), (4, 4, 128), (4, 8, 128), (8, 4, 128)], [(1, 4, 256), (1, 16, 128), (2, 4, 128)]
    yield windows.window_sweep(BENCHMARKS[1], {1: forward, 4: backward})


@pytest.mark.parametrize("mode", [*STEMS, "linear"])
def test_the_gradient_where_rounding_decides_the_pixel(mode, block, device):
    """It is the forward's transpose, except where that of CUDA's own nearest kernels is not."""
    overload = f"{overload_of(mode, 1)}_backward"
    for size, resized in itertools.product((2, 14, 26), (22, 41, 46, 82)):
        x, grad = torch.eye(size, device=device)[None].requires_grad_(), torch.eye(resized, device=device)[None]
        arguments = grad, [resized], [1, resized, size], *[False] * (mode == "linear")
        with block(strict=True) as report:
            matrix, gradient = resizing(mode, (resized,))(x), getattr(aten, overload)(*arguments)
        assert report.hits[overload] == 1
        expected = getattr(aten, overload)(*arguments) if mode in STEMS and device.type == "cuda" else matrix.mT
        torch.testing.assert_close(gradient, expected, rtol=0, atol=2**-24)


@each(
    [
        Case("a size of 0", (NEAREST,), lambda x: aten.upsample_nearest2d.default(x, [0, 3]), (Input(SHAPE),)),
        Case("3 dims", (BILINEAR,), lambda x: aten.upsample_bilinear2d.default(x, [3, 3], False), (Input((2, 3, 4)),)),
        Case(
            "a gradient's shape",
            (f"{NEAREST}_backward",),
            lambda grad: aten.upsample_nearest2d_backward(grad, [8, 10], SHAPE),
            (Input(SHAPE),),
        ),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_a_factor_that_changes_no_size_is_left_to_pytorch(device):
    case = Case("", (NEAREST,), resizing("nearest", 1.1), (Input(SHAPE),))
    check_declined(case, device, "scale factor disagrees with the sizes", strict=True)
