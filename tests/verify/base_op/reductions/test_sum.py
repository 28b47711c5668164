"""sum, whose cases also cover the layouts of the reduction engine."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64

from tests.benchmark.case import Benchmark, Operand, bf16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import HALVES, HUGE_ROWS
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, matrix, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_dims, random_input, random_shape

pytestmark = pytest.mark.usefixtures("each_launcher")

HITS = ("sum.dim_IntList",)


def total(name, x, dim, keepdim=False, dtype=None, **marks):
    return Case(f"sum {name}", HITS, lambda x, dtype: x.sum(dim, keepdim, dtype=dtype), (x, dtype), **marks)


def rms_weight_gradient(order, shape, dtype, **marks):
    def call(a, b):
        return (a.permute(order) * b.permute(order)).sum((0, 1, 2))

    return Case(f"sum rms weight gradient {order} {shape}", HITS, call, (Input(shape, dtype),) * 2, **marks)


TYPES = [
    *(total(f"{short_name(dtype)} rows", matrix(dtype), 1) for dtype in FLOATS + INTEGERS),
    *(total(f"{short_name(dtype)} columns", matrix(dtype), 0) for dtype in (*FLOATS, int32, torch.bool)),
    *(
        total(f"{short_name(source)} as {short_name(dtype)}", matrix(source, std=3.0), 1, dtype=dtype)
        for source, dtype in [
            (bfloat16, float32),
            (float32, bfloat16),
            (float32, float64),
            (float64, float16),
            (float32, int32),
            (int8, float32),
            (int8, int8),
            (int64, int32),
            (torch.bool, float16),
        ]
    ),
    total("as bool", Input((64, 2), torch.bool), 1, dtype=torch.bool),
    total("as bool, of values that cancel", matrix(std=0.0, put=(((3, 0), 0.5), ((3, 1), -0.5))), 1, dtype=torch.bool),
    total("long bool", Input((70_001,), torch.bool), 0),
    total("long int64", Input((70_001,), int64), 0),
    total("long fp64", Input((70_001,), float64), 0),
]

VALUES = [
    total("bf16 past 256 terms", Input((16384, 16), bfloat16, mean=1.0), 0),
    total("fp16 whose partial sums overflow", Input((2, 9000), float16, put=((0, 4096), (1, -4096))), None),
    total("fp16 that overflows", matrix(float16, mean=1000.0), 1),
    total("positive terms", Input((3, 70_001), mean=100.0), 1),
    *(
        total(f"nan and inf over {dim}", matrix(put=(((1, 1), NAN), ((2, 2), INF), ((2, 3), -INF), ((4, 2), INF))), dim)
        for dim in (0, 1)
    ),
]

DIMS = [
    Case("sum with no arguments", HITS, torch.sum, (matrix(),)),
    *(total(f"dim={dim}", matrix(), dim) for dim in (None, [], (), -1, -2, (1, 0), (-1, 0))),
    *(total(f"dim={dim} keepdim", matrix(), dim, keepdim=True) for dim in (None, [], 0, 1)),
    *(total(f"0-d dim={dim}", Input(()), dim, keepdim=dim == 0) for dim in (None, [], 0, -1)),
    total("a dim of size 1", Input((37, 1, 5)), 1),
    total("kept dims of size 1", Input((1, 37, 1)), 1, keepdim=True),
]

LAYOUTS = [
    *(total(f"rows {shape}", Input(shape), 1, edge=True) for shape in [(1, 1), (1001, 3), (7, 1025), (3, 20_011)]),
    *(total(f"columns {shape}", Input(shape), 0, edge=True) for shape in [(3, 1001), (1025, 7), (20_011, 3)]),
    total("everything, in two launches", Input((200_003,)), 0, edge=True),
    total("aligned rows", Input((64, 1024), bfloat16), 1),
    total("aligned columns", Input((1024, 128), bfloat16), 0),
    total("columns of odd width", Input((8192, 131), bfloat16), 0, edge=True),
    total("narrow rows", Input((4099, 16), bfloat16), 1),
    *(
        total(f"rows of {length} {short_name(dtype)}", Input((67, length), dtype), 1)
        for dtype, length in [(bfloat16, 2), (bfloat16, 15), (bfloat16, 127), (float64, 4), (torch.bool, 255)]
    ),
    total("odd rows", Input((9, 5001), bfloat16), 1, edge=True),
    total("misaligned", Input((64, 1024), bfloat16, offset=1), 1),
    total("middle", Input((5, 67, 33)), 1, edge=True),
    total("all but channels", Input((6, 10, 7, 9), bfloat16), (0, 2, 3), edge=True),
    total("all but channels, channels_last", Input((6, 10, 7, 9), order=CHANNELS_LAST), (0, 2, 3), keepdim=True),
    total("pixels, channels_last", Input((6, 10, 7, 9), order=CHANNELS_LAST), (2, 3), keepdim=True),
    total("alternating, fast axis kept", Input((3, 4, 5, 3, 2, 7)), (0, 2, 4), edge=True),
    total("alternating, fast axis reduced", Input((3, 4, 5, 3, 2, 7)), (1, 3, 5)),
    total("alternating and long", Input((41, 2, 37, 2, 29)), (0, 2, 4)),
    total("kept dims reordered", Input((5, 6, 7, 9), order=(3, 1, 0, 2)), 1),
    *(total(f"transposed over {dim}", matrix(order=TRANSPOSED), dim) for dim in (0, 1, None)),
    *(total(f"every second column over {dim}", matrix(steps=(1, 2)), dim) for dim in (0, 1, None)),
    *(total(f"padded rows over {dim}", Input((37, 64), pad=3, offset=1), dim) for dim in (0, 1, None)),
    *(total(f"expanded over {dim}", matrix(steps=(0, 1)), dim) for dim in (0, 1, None)),
    total("all expanded", matrix(steps=(0, 0)), 1),
    Case("sum windows", HITS, lambda x: x.unfold(0, 9, 2).sum(1), (Input((1031,)),)),
    *(
        rms_weight_gradient(order, (3, 5, 67, 128), dtype)
        for order, dtype in [((0, 2, 1, 3), float32), ((1, 0, 2, 3), bfloat16)]
    ),
]

LARGE = [
    total("many short odd rows", Input((16400, 87), bfloat16), 1),
    total("many short columns", Input((300, 40, 120), bfloat16), 1, gpu=True),
    total("large columns", Input((4096, 4096), bfloat16), 0, gpu=True),
    total("large rows", Input((4096, 4096), bfloat16), 1, gpu=True),
    total("large everything", Input((4096, 4096), mean=0.1), None, gpu=True),
    total("large bias gradient", Input((16384, 768), bfloat16), 0, gpu=True),
    total("large fp32 bias gradient", Input((16384, 768)), 0, gpu=True),
    total("large all but channels", Input((16, 256, 56, 56), bfloat16), (0, 2, 3), gpu=True),
    total("large narrow rows", Input((1_048_576, 16), bfloat16), 1, gpu=True),
    total("large narrow columns", Input((1_048_576, 16), bfloat16), 0, gpu=True),
    total("large all but the middle, of odd width", Input((1828, 264, 7)), (0, 2), gpu=True),
    total("large middle", Input((16, 512, 2048), bfloat16), 1, gpu=True),
    total("large vocabulary rows", Input((301, 50_257)), 1, gpu=True),
    total("large columns of odd width", Input((4096, 5001), bfloat16), 0, gpu=True),
    total("large transposed and strided", Input((3001, 2050), order=TRANSPOSED, steps=(2, 1)), 0, gpu=True),
    total("rows of 151,552", Input((100, 151_552), bfloat16), 1, gpu=True),
    total("more than 65,535 batches", Input((70_001, 5, 33)), 1, gpu=True),
    total("more than 65,535 column tiles", Input((2, 9_000_001)), 0, gpu=True),
    *(rms_weight_gradient(order, (4, 16, 256, 128), float32, gpu=True) for order in [(0, 2, 1, 3), (1, 0, 2, 3)]),
]

CASES = TYPES + VALUES + DIMS + LAYOUTS + LARGE

OPINFO = [OpInfo("sum", "sum.dim_IntList", (float32, int8))]

GRADIENTS = [Case("sum", ("sum.dim_IntList",), lambda x: x.sum(0), (leaf(3, 5, order=TRANSPOSED),))]

HUGE = [
    Case("sum rows", HITS, lambda x: x.sum(1, dtype=torch.float32), HALVES),
    Case("sum columns", HITS, lambda x: x.sum(0, dtype=torch.float32), HALVES),
    Case("sum everything", HITS, lambda x: x.sum(dtype=torch.float32), HALVES),
    Case("sum of a few distant rows", HITS, lambda x: x[:: HUGE_ROWS - 1].sum(0), HALVES),
]

OFFSETS = {"sum": lambda offset: total("", Input((37, 768), bfloat16, offset=offset), 0)}

PLANNER_CALLS = [
    PlannerCall("sum of rows", lambda x, row: x.sum(1), scratch=True),
    PlannerCall("sum of columns", lambda x, row: x.sum(0), scratch=True),
    PlannerCall("sum of all", lambda x, row: x.sum()),
]


def random_sum(rng):
    shape = random_shape(rng)
    dims = random_dims(rng, len(shape))
    x = random_input(rng, shape, rng.choice(FLOATS * 2 + INTEGERS))
    return total(f"over {dims}", x, dims, keepdim=rng.random() < 0.5, dtype=rng.choice((None, None, torch.float64)))


RANDOM = {random_sum: 12}


def sum_over(x, dims):
    return x.sum(dims)


def sum_benchmark(group: str, x: Operand, dims: list[int]) -> Benchmark:
    def make(device, small=False):
        return x.make(device, small), dims

    moved = x.nbytes + x.nbytes // math.prod(x.sizes[dim] for dim in dims)
    return Benchmark(f"sum {x} over {dims}", group, make, sum_over, ("sum.dim_IntList",), moved)


BENCHMARKS = [
    sum_benchmark("core", bf16(16384, 4096), [0]),
    sum_benchmark("core", bf16(16384, 4096), [1]),
    sum_benchmark("core", fp32(8192, 8192), [0, 1]),
    sum_benchmark("core", bf16(32768, 768), [0]),
    sum_benchmark("core", bf16(64, 256, 56, 56), [0, 2, 3]),
    sum_benchmark("core", fp32(8, 32, 2048, 128, layout=(0, 2, 1, 3)), [0, 1, 2]),
    sum_benchmark("core", bf16(4194304, 16), [1]),
    sum_benchmark("core", bf16(4194304, 16), [0]),
    sum_benchmark("core", bf16(64, 512, 2048), [1]),
    sum_benchmark("other", bf16(2048, 50257), [0]),
    sum_benchmark("other", fp32(2048, 50257), [1]),
    sum_benchmark("other", bf16(256, 192, 28, 28, layout="channels_last"), [0, 2, 3]),
    sum_benchmark("other", fp32(24, 1000003), [1]),
    sum_benchmark("other", bf16(4096, 768), [0]),
]


def survey(rng):
    return [sum_benchmark("", shapes.block(rng), rng.choice([[0], [1], [2], [0, 1], [0, 2]]))]


def sweeps():
    from tests.benchmark.tuning import candidates

    for x, dims, widths in [
        (bf16(16384, 4096), [0], (32, 64, 256)),
        (bf16(32768, 768), [0], (32, 64, 256)),
        (bf16(64, 512, 2048), [1], (64, 256)),
        (bf16(2048, 50257), [0], (64, 256, 1024)),
        (bf16(4096, 768), [0], (32, 64)),
        (bf16(16384, 4096), [1], (256, 1024, 4096)),
        (bf16(64, 256, 56, 56), [0, 2, 3], (16384,)),
        (fp32(8192, 8192), [0, 1], (16384,)),
        (fp32(8, 32, 2048, 128, layout=(0, 2, 1, 3)), [0, 1, 2], (32, 64, 128)),
        (bf16(4194304, 16), [0], (16,)),
        (bf16(4194304, 16), [1], (16,)),
    ]:
        yield candidates.reduction_sweep(sum_benchmark("", x, dims), widths)
    for x in bf16(63140, 40, 8), bf16(595, 168, 184), bf16(2123, 8, 288), bf16(64, 197, 768), fp32(2844, 17, 171):
        yield candidates.short_reduction_sweep(sum_benchmark("", x, [1]))


@each(
    [
        total("dim too large", matrix(), 2),
        total("dim too small", matrix(), -3),
        total("dim repeated", matrix(), (0, 0)),
        total("dim repeated by its negative", matrix(), (1, -1)),
        total("dim 1 of a 0-d tensor", Input(()), 1),
        total("dim repeated on a 0-d tensor", Input(()), (0, -1)),
        total("dim too large on an empty tensor", Input((0, 3)), 2),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        total("of nothing", Input((0,)), None),
        total("over an empty dim", Input((3, 0, 5), torch.int8), 1, keepdim=True),
        total("beside an empty dim", Input((3, 0, 5)), 2),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([total("input", matrix(torch.complex64), 1), total("result", matrix(), 1, dtype=torch.complex64)])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


def test_unsupported_dtypes_fall_back(device):
    check_declined(total("fp8", matrix(torch.float8_e5m2), 1, dtype=torch.float32), device, "unsupported dtype")


def test_a_cached_plan_is_keyed_on_every_argument(device):
    for dim, keepdim, dtype in [(0, False, None), (1, False, None), (1, True, None), (1, True, torch.float64)]:
        check(total("square", Input((37, 37)), dim, keepdim, dtype), device)
