"""cumsum, whose cases also cover the layouts of the scan engine. Integers show any element that is lost or repeated."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64

from tests.benchmark.case import Benchmark, Operand, bf16, fp32, maker, with_constants
from tests.benchmark.tuning import shapes
from tests.verify.base_op.reductions.calls import reduction, with_lines
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INF, INTEGERS, NAN, TRANSPOSED, Input, leaf, matrix, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_input, random_shape

OP = "cumsum"


def sized(shape, dim, dtype=int32, **marks):
    return reduction(OP, f"{shape} {short_name(dtype)} over {dim}", Input(shape, dtype), dim, dtype=dtype, **marks)


def awkward(length, dim):
    lines = [[(3, NAN)], [(length // 2, INF)], [(7, INF), (length - 2, -INF)], [], [], [], []]
    return reduction(OP, f"of {length} with inf and nan over {dim}", with_lines(lines, length, dim), dim)


TYPES = [
    *(reduction(OP, short_name(dtype), matrix(dtype), 1) for dtype in FLOATS + INTEGERS),
    *(reduction(OP, f"{short_name(dtype)} columns", matrix(dtype), 0) for dtype in (float32, float16, torch.bool)),
    *(
        reduction(OP, f"{short_name(source)} as {short_name(dtype)}", matrix(source, std=3.0), 1, dtype=dtype)
        for source, dtype in [
            (bfloat16, float32),
            (float32, bfloat16),
            (float32, int32),
            (int64, int8),
            (int8, float64),
        ]
    ),
]

LAYOUTS = [
    *(sized(shape, 1, edge=True) for shape in [(1001, 3), (3, 5001), (3, 33_001)]),
    *(sized(shape, 0, edge=True) for shape in [(3, 1001), (100, 132), (9001, 3)]),
    sized((), 0),
    sized((37, 1), 1),
    sized((70_001,), -1),
    sized((3, 67, 5), 1),
    sized((2, 2100, 2, 3), 1, int64),
    *(sized(shape, 1, edge=True) for shape in [(331, 70, 3), (2, 17_001, 2), (15, 37, 131), (101, 5, 3)]),
    *(reduction(OP, f"transposed over {dim}", Input((300, 70), int8, order=TRANSPOSED), dim) for dim in (0, 1)),
    reduction(OP, "channels_last", Input((2, 10, 7, 9), int32, order=CHANNELS_LAST), 2),
    reduction(OP, "strided and misaligned", Input((2, 33_001), int8, steps=(1, 2), offset=1), 1),
    reduction(OP, "expanded", matrix(int32, steps=(1, 0)), 1),
    reduction(OP, "a long mask", Input((2, 33_001), torch.bool), 1),
    reduction(OP, "truncated in splits", Input((2, 33_001), std=3.0), 1, dtype=int64),
]

VALUES = [awkward(131, 1), awkward(33_001, 1), awkward(9001, 0), sized((3, 33_001), 1, float32)]

LARGE = [
    sized((4099, 4096), 1, float32, gpu=True),
    sized((4099, 4096), 0, float32, gpu=True),
    sized((4099, 4096), 0, gpu=True),
    sized((4099, 4096), 0, bfloat16, gpu=True),
    *(sized(shape, 0, gpu=True, edge=True) for shape in [(131, 510), (2200, 30)]),
    sized((70_001, 64), 0, gpu=True),
    sized((20, 300_000), 0, gpu=True),
    sized((300, 70_000), 0, gpu=True),
    sized((300, 300_000), 0, gpu=True),
    *(sized(shape, 1, bfloat16, gpu=True) for shape in [(30_001, 40, 3), (2501, 200, 3), (469, 200, 16)]),
    sized((64, 151_936), 1, float32, gpu=True),
    sized((8, 151_936), 1, gpu=True),
    sized((301, 50_257), 1, gpu=True),
]

CASES = TYPES + LAYOUTS + VALUES + LARGE

OPINFO = [OpInfo(OP, OP, (float32,))]

GRADIENTS = [Case(OP, (OP,), lambda x: x.cumsum(0), (leaf(3, 5),))]

HUGE = [Case(f"cumsum over {dim}", (OP,), lambda x, dim=dim: x.cumsum(dim, dtype=int8), BYTES) for dim in (0, 1)]

OFFSETS = {OP: lambda offset: reduction(OP, "", Input((37, 768), int32, offset=offset), 1)}

PLANNER_CALLS = [
    PlannerCall("cumsum of rows", lambda x, row: x.cumsum(1), scratch=True),
    PlannerCall("cumsum of columns", lambda x, row: x.cumsum(0), scratch=True),
]


def random_cumsum(rng):
    shape = random_shape(rng, min_rank=1)
    dim = rng.randrange(len(shape))
    return reduction(OP, f"over {dim}", random_input(rng, shape, rng.choice(INTEGERS)), dim)


RANDOM = {random_cumsum: 6}


def cumsum(x, dim):
    return x.cumsum(dim)


def cumsum_benchmark(group: str, x: Operand, dim: int) -> Benchmark:
    return Benchmark(f"cumsum {x} over {dim}", group, with_constants(maker(x), dim), cumsum, (OP,), 2 * x.nbytes)


BENCHMARKS = [
    cumsum_benchmark("tail", fp32(16384, 4096), 0),
    cumsum_benchmark("tail", fp32(16384, 4096), 1),
    cumsum_benchmark("other", fp32(8, 151936), 1),
    cumsum_benchmark("other", bf16(262144, 128), 0),
]


def survey(rng):
    return [cumsum_benchmark("", shapes.block(rng), rng.randrange(3)), cumsum_benchmark("", shapes.matrix(rng), 1)]


def sweeps():
    from tests.benchmark.tuning import candidates

    yield candidates.scan_columns_sweep(BENCHMARKS[0])
    yield from map(candidates.scan_rows_sweep, BENCHMARKS[1:3])


@pytest.mark.parametrize("dim", [0, 1])
def test_half_precision_is_rounded_only_once(dim, block, device):
    """PyTorch's GPU kernel rounds at each addition, so the accuracy rule would let that pass."""
    x = torch.randint(4, (5000, 8) if dim == 0 else (8, 5000), device=device)
    halves = x.to(bfloat16)
    with block(strict=True) as report:
        sums = halves.cumsum(dim)
    assert report.hits[OP] == 1
    assert torch.equal(sums, x.cumsum(dim).to(bfloat16))


def test_one_very_long_row_is_left_to_pytorch(device):
    check_declined(sized((2**21 + 1,), 0, int64), device, "native is faster", strict=True)


@each([reduction(OP, "dim too large", matrix(), 2), reduction(OP, "as bool", matrix(), 1, dtype=torch.bool)])
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)
