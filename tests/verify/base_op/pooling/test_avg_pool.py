"""Average pooling, with a given window or an adaptive one."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import bf16, fp32
from tests.verify import windows
from tests.verify.compare import Case, check_rejected, each
from tests.verify.inputs import Input, leaf
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.windows import LAST

AVERAGE, ADAPTIVE = "avg_pool2d", "_adaptive_avg_pool2d"
SHAPE = (2, 3, 7, 6)


def pooling(*window):
    return lambda x: F.avg_pool2d(x, *window)


def adapting(size):
    return lambda x: F.adaptive_avg_pool2d(x, size)


def pool(name, x, *window, **options):
    return windows.both_passes(f"avg_pool {name}", AVERAGE, pooling(*window), x, **options)


def adaptive(name, x, size, **options):
    return windows.both_passes(f"adaptive_avg_pool {name}", ADAPTIVE, adapting(size), x, **options)


CASES = [
    pool("2x2", Input((3, 3, 6, 8), bfloat16), 2),
    pool("3x3/2 channels_last", Input((2, 8, 7, 6), float16, **LAST), 3, 2, edge=True),
    pool("overhanging", Input(SHAPE), 3, 2, 1, True, edge=True),
    pool("without its padding", Input(SHAPE, float64), 3, 2, 1, True, False),
    pool("with a divisor and gaps", Input((3, 7, 9)), 2, 3, 1, True, True, -5),
    pool("of whole images", Input((2, 3, 7, 7)), 7),
    pool("of whole images, channels_last", Input((2, 8, 20, 31), bfloat16, **LAST), (20, 31), 3, 0, True, edge=True),
    pool("of a whole image whose sum overflows", Input((3, 9, 9), float16, mean=2000.0), 9),
    pool("of whole images with a divisor", Input((2, 3, 7, 7)), 7, 7, 0, False, True, 3),
    pool("of padded whole images", Input((2, 3, 7, 7)), 7, 7, 1),
    pool("of a large sliding window", Input((1, 2, 6, 12)), (4, 9), 1),
    pool("of a strided input", Input(SHAPE, steps=(2, 1, 1, 2), offset=1), 2, upstream=LAST),
    windows.both_passes("avg_pool1d", AVERAGE, lambda x: F.avg_pool1d(x, 3, 2, 1), Input((2, 3, 11))),
    adaptive("uneven", Input(SHAPE), (3, 4), edge=True),
    adaptive("channels_last", Input((2, 8, 7, 6), bfloat16, **LAST), (2, 6)),
    adaptive("growing", Input((3, 2, 3), float64), (5, 4)),
    adaptive("of long rows", Input((1, 2, 2, 131)), (1, 2)),
    pool("of feature maps", Input((16, 64, 56, 56), bfloat16), 2, gpu=True),
    pool("of large whole images", Input((2, 3, 500, 501)), (500, 501), gpu=True),
    adaptive("of a pyramid", Input((8, 96, 61, 60), **LAST), 6, gpu=True),
]

OPINFO = [
    OpInfo("nn.functional.avg_pool2d", AVERAGE, (float32,), errors_reach=False),
    OpInfo("nn.functional.adaptive_avg_pool2d", ADAPTIVE, (float32,), errors_reach=False),
]
GRADIENTS = [
    Case("avg_pool", (AVERAGE, f"{AVERAGE}_backward"), pooling(2, 1), (leaf(1, 2, 3, 3),)),
    Case("adaptive_avg_pool", (ADAPTIVE, f"{ADAPTIVE}_backward"), adapting(2), (leaf(1, 2, 3, 3),)),
]
OFFSETS = {"avg_pool": lambda offset: pool("", Input((1, 4, 4, 4), offset=offset, **LAST), 2)}
HUGE = [
    windows.far_apart("avg_pool", AVERAGE, pooling(2)),
    windows.far_apart("adaptive_avg_pool", ADAPTIVE, adapting(8)),
]
PLANNER_CALLS = [PlannerCall("avg_pool", lambda x, row: F.avg_pool2d(x[:, None], (1, 2)))]


def random_avg_pool(rng):
    x, upstream = windows.random_images(rng)
    if rng.random() < 0.5:
        size = rng.choices((2, 3, 5), k=2)
        return adaptive(f"to {size} of {x}", x, size, upstream=upstream)
    window = rng.choices((1, 2, 3), k=2), rng.choices((1, 2, 3), k=2), 0, rng.random() < 0.5
    return pool(f"{window} of {x}", x, *window, upstream=upstream)


RANDOM = {random_avg_pool: 1}


def benchmark(group, x, kernel, stride):
    name = f"avg_pool {kernel}x{kernel}" + f"/{stride}" * (stride != kernel)
    return windows.window_benchmark(
        name, group, AVERAGE, pooling(kernel, stride), x, lambda n: (n - kernel) // stride + 1
    )


def adaptive_benchmark(group, x, side):
    return windows.window_benchmark(f"adaptive_avg_pool to {side}", group, ADAPTIVE, adapting(side), x, lambda n: side)


BENCHMARKS = [
    benchmark("conv", bf16(128, 256, 56, 56), 2, 2),
    adaptive_benchmark("other", fp32(16, 512, 60, 60), 6),
]


def survey(rng):
    x = windows.random_batch(rng)
    return [
        benchmark("", x, *rng.choice([(2, 2), (3, 1), (3, 2), (5, 3), (x.shape[-1],) * 2])),
        adaptive_benchmark("", windows.random_batch(rng), rng.choice((2, 3, 6, 7))),
    ]


def sweeps():
    forward, backward = [(1, 4, 256), (1, 16, 128), (2, 4, 128), (2, 8, 128)], [(2, 16, 128), (4, 4, 128), (4, 8, 128)]
    yield windows.window_sweep(BENCHMARKS[0], {4: forward, 1: [*backward, (8, 4, 128)]})


@each(
    [
        Case("a divisor of 0", (AVERAGE,), pooling(2, 2, 0, False, True, 0), (Input(SHAPE),)),
        Case("a window larger than the input", (AVERAGE,), pooling(8), (Input(SHAPE),)),
        Case("too much padding", (AVERAGE,), pooling(2, 2, 2), (Input(SHAPE),)),
        Case("a matrix", (ADAPTIVE,), lambda x: torch._adaptive_avg_pool2d(x, (2, 2)), (Input((4, 4)),)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_a_padded_channels_last_gradient_is_that_of_the_cpu(block, device):
    """CUDA's channels_last kernel has ignored the padding, so it cannot be the judge."""
    case = pool("", Input((2, 4, 5, 6), **LAST), 3, 2, 1, True, False)
    args = case.build(device)
    with block(strict=True) as report:
        ours = case.call(*args)
    assert set(case.hits) <= set(report.hits)
    torch.testing.assert_close(ours, case.call(*(arg.cpu() for arg in args)), check_device=False)
