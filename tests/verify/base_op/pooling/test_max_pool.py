"""Max pooling with indices."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float64

from tests.benchmark.case import bf16, fp32
from tests.verify import windows
from tests.verify.compare import Case, check_rejected, each
from tests.verify.inputs import INF, NAN, Input, leaf
from tests.verify.op_rows import PlannerCall
from tests.verify.windows import LAST

HITS = FORWARD, BACKWARD = "max_pool2d_with_indices", "max_pool2d_with_indices_backward"
SHAPE = (2, 8, 7, 6)


def pooling(*window, **options):
    return lambda x: F.max_pool2d(x, *window, **options)


def pool(name, x, *window, ceil_mode=False, **options):
    forward = pooling(*window, ceil_mode=ceil_mode, return_indices=True)
    return windows.both_passes(f"max_pool {name}", FORWARD, forward, x, **options)


def special(name, **values):
    return [
        pool(f"of {name}{layout}", Input((1, 2, 5, 4), **values, **order), 3, 2, 1)
        for layout, order in (("", {}), (", channels_last", LAST))
    ]


CASES = [
    pool("2x2", Input((3, 3, 6, 8), bfloat16), 2, exact=True),
    pool("3x3/2 channels_last", Input(SHAPE, bfloat16, **LAST), 3, 2, 1, edge=True),
    pool("2x2 channels_last with a row left over", Input(SHAPE, float16, **LAST), 2),
    pool("overhanging", Input((2, 3, 7, 6), float64), (2, 3), 2, (0, 1), ceil_mode=True, edge=True),
    pool("dilated and unbatched", Input((3, 7, 9)), 3, (1, 3), 1, 2),
    pool("of a large window", Input((1, 3, 6, 11)), (6, 10), 1),
    pool("of a strided input", Input(SHAPE, steps=(1, 2, 1, 2), offset=1), 2, upstream=LAST),
    pool("with an expanded gradient", Input(SHAPE, **LAST), 2, upstream={"steps": (0, 0, 0, 0)}),
    windows.both_passes("max_pool1d", FORWARD, lambda x: F.max_pool1d(x, 3, 2, return_indices=True), Input((2, 3, 11))),
    *special("ties", classes=2),
    *special("-inf", put=((..., -INF),)),
    *special("NaNs", put=(((0, 0), NAN), ((0, 1, 1, 1), NAN))),
    Case(
        "max_pool of signed zeros",
        (FORWARD,),
        pooling(2, return_indices=True),
        (Input((1, 2, 4), put=((..., 0.0), ((0, 0, 0), -0.0), ((0, 1, 3), -0.0))),),
        exact=True,
    ),
    pool("of a stem", Input((8, 64, 112, 112), bfloat16, **LAST), 3, 2, 1, gpu=True),
    pool("of large odd images", Input((5, 7, 255, 257)), 3, 2, 1, gpu=True),
]

GRADIENTS = [Case("max_pool", HITS, pooling(2), (leaf(1, 2, 4, 4),))]
SAVING = [windows.saved("max_pool", FORWARD, pooling(3, 2, 1), Input((1, 4, 5, 6), **LAST))]
OFFSETS = {"max_pool": lambda offset: pool("", Input((1, 8, 4, 4), bfloat16, offset=offset, **LAST), 2)}
HUGE = [windows.far_apart("max_pool", FORWARD, pooling(2))]
PLANNER_CALLS = [PlannerCall("max_pool", lambda x, row: F.max_pool2d(x[:, None], (1, 2)))]


def random_max_pool(rng):
    x, upstream = windows.random_images(rng)
    kernel = rng.choices((2, 3), k=2)
    window = kernel, rng.choices((1, 2, 3), k=2), rng.choices((0, 1), k=2)
    return pool(f"{window} of {x}", x, *window, ceil_mode=rng.random() < 0.5, upstream=upstream)


RANDOM = {random_max_pool: 1}


def benchmark(group, x, kernel, stride, padding):
    name = f"max_pool {kernel}x{kernel}" + f"/{stride}" * (stride != kernel)
    forward = pooling(kernel, stride, padding)
    return windows.window_benchmark(
        name, group, FORWARD, forward, x, lambda n: (n + 2 * padding - kernel) // stride + 1
    )


BENCHMARKS = [
    benchmark("conv", bf16(128, 64, 112, 112, layout="channels_last"), 3, 2, 1),
    benchmark("conv", bf16(32, 32, 256, 256), 2, 2, 0),
    benchmark("other", fp32(64, 64, 112, 112), 3, 2, 1),
]


def survey(rng):
    return [
        benchmark("", windows.random_batch(rng), *rng.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2), (9, 1, 4)]))
    ]


def sweeps():
    forward, backward = [(4, 1, 128), (4, 2, 128), (8, 1, 256)], [(4, 1, 128), (4, 1, 256), (2, 2, 256), (2, 4, 128)]
    yield windows.window_sweep(BENCHMARKS[0], {9: forward, 4: [*backward, (8, 1, 128)]})
    forward, backward = [(1, 4, 128), (1, 8, 256), (2, 4, 128)], [(2, 4, 256), (2, 16, 128), (4, 4, 128), (4, 8, 128)]
    yield windows.window_sweep(BENCHMARKS[1], {4: forward, 1: backward})


def backward(grad, x, indices):
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)


@each(
    [
        *(
            Case(name, (FORWARD,), pooling(*window), (Input(shape),))
            for name, shape, window in [
                ("a matrix", (4, 4), (2,)),
                ("a window larger than the input", SHAPE, (8,)),
                ("a stride of 0", SHAPE, (2, 0)),
                ("too much padding", SHAPE, (3, 1, 2)),
                ("a dilation of 0", SHAPE, (2, 1, 0, 0)),
                ("three sizes", SHAPE, ((2, 2, 2),)),
            ]
        ),
        Case("a gradient's shape", (BACKWARD,), backward, (Input(SHAPE), Input(SHAPE), Input(SHAPE, torch.int64))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@pytest.mark.parametrize("index", [-7, 16, 2**30])
def test_an_index_outside_the_image_gives_no_gradient(index, block, device):
    grad, x = torch.ones(1, 2, 2, device=device), torch.ones(1, 4, 4, device=device)
    with block(strict=True) as report:
        result = backward(grad, x, torch.full((1, 2, 2), index, device=device))
    assert report.hits[BACKWARD] and not result.any()
