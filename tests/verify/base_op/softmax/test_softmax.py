"""softmax, log_softmax and their backwards. They share kernels, so most layouts go to one of the two."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int64

from tests.benchmark.case import (
    DTYPES,
    HIDDEN,
    Benchmark,
    Operand,
    bf16,
    fp32,
    maker,
    pointwise_benchmark,
    training,
    with_constants,
)
from tests.benchmark.tuning import shapes
from tests.verify.accuracy import assert_accurate
from tests.verify.compare import Case, check_declined, check_rejected, check_served_or_rejected, each, gradients, saving
from tests.verify.huge_inputs import HUGE_WIDTH, huge_rows
from tests.verify.inputs import (
    CHANNELS_LAST,
    DENSE,
    FLOATS,
    INF,
    NAN,
    TRANSPOSED,
    Input,
    leaf,
    optional_leaf,
    short_name,
)
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_classes, random_layouts
from tests.verify.reference import moved, widened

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
SMALL, SUBTILED, PEELED, WIDE = (19, 100), (1341, 49), (67, 1001), (2, 16_501)

WIDTHS = [
    *(sized(op, (19, 128), dtype) for op, dtype in zip(BOTH * 2, FLOATS, strict=True)),
    *(sized(op, shape) for op in BOTH for shape in [SMALL, WIDE]),
    sized(PLAIN, ()),
    *(sized(PLAIN, shape, edge=True) for shape in [(5, 1), (67, 7)]),
    sized(PLAIN, SUBTILED, bfloat16, edge=True),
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
    sized(LOG, (2, 1100, 24), bfloat16, dim=1, edge=True),
    sized(PLAIN, (1030, 72), bfloat16, dim=0),
    sized(PLAIN, (700, 40), dim=0),
    sized(PLAIN, (5, 1, 33), dim=1),
    sized(PLAIN, (19, 100, 1), dim=1),
]

# On a GPU, fp16 to fp32 is one op, `half_to_float`. Any other pair is a cast first.
RESULTS = [
    *(softmax(op, "fp16 to fp32", SMALL, float16, result=float32) for op in BOTH),
    softmax(PLAIN, "wide fp16 to fp32", WIDE, float16, result=float32),
    softmax(LOG, "odd fp16 to fp32", PEELED, float16, result=float32),
    softmax(LOG, "columns of fp16 to fp32", (100, 67), float16, dim=0, result=float32),
    softmax(PLAIN, "long columns of fp16 to fp32", (1100, 24), float16, dim=0, result=float32),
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
    softmax(PLAIN, "long columns, gradient of a sum", (1100, 24), dim=0, x={"pad": 3}, upstream={"steps": (0, 0)}),
    softmax(PLAIN, "long columns, outer dims swapped", (2, 3, 1030, 4), dim=2, x={"order": (1, 0, 2, 3)}),
    backward(PLAIN, "of a transposed result", Input(SMALL), Input(SMALL, order=TRANSPOSED)),
    backward(LOG, "of a strided result", Input((100, 67)), Input((100, 67), steps=(2, 3), mean=-4.0), dim=0),
]

VALUES = [
    *(case for op in BOTH for case in awkward_rows(op, *SMALL)),
    *awkward_rows(PLAIN, *SUBTILED, bfloat16),
    *awkward_rows(PLAIN, *PEELED, float16),
    *awkward_rows(LOG, 9, WIDE[1]),
    *awkward_rows(PLAIN, 9, 5001, dim=0),
    *awkward_rows(LOG, 9, 1100, bfloat16, dim=0),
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
    sized(PLAIN, (8192, 1024), bfloat16, dim=0, gpu=True),
    sized(LOG, (8192, 131), dim=0, gpu=True),
    sized(PLAIN, (300, 1500, 128), bfloat16, dim=1, gpu=True),
    sized(LOG, (8, 21, 256, 256), dim=1, gpu=True),
]

CASES = WIDTHS + DIMS + RESULTS + LAYOUTS + VALUES + LARGE

OPINFO = [
    OpInfo("softmax", "_softmax", (float32,)),
    OpInfo("log_softmax", "_log_softmax", (bfloat16,)),
    # OpInfo has a sample of two dtypes for CUDA, whose kernel refuses it.
    OpInfo(
        "_softmax_backward_data",
        "_softmax_backward_data",
        (float32,),
        invalid=lambda sample: sample.input.dtype != sample.args[0].dtype,
    ),
]

GRADIENTS = [Case(op, HITS[op], getattr(torch, op), (leaf(3, 5), 1)) for op in BOTH]

SAVING = saving("softmax", HITS[PLAIN], lambda x: x.softmax(1), SMALL, parameters=0)

OFFSETS = {"softmax": lambda offset: softmax(PLAIN, "", (3, 5001), bfloat16, x={"offset": offset})}

PLANNER_CALLS = [
    PlannerCall("softmax", lambda x, row: x.softmax(1), scratch=True),
    PlannerCall("softmax backward", lambda x, row: torch._softmax_backward_data(x, x, 1, x.dtype)),
]


def random_softmax(rng):
    dim = rng.randint(0, 3)
    shape = random_classes(rng, dim)
    layouts = random_layouts(rng, shape, "x", "upstream")
    return softmax(rng.choice(BOTH), f"over {dim}", shape, rng.choice(FLOATS), dim=dim, **layouts)


RANDOM = {random_softmax: 2}


def softmax_over(x, dim):
    return x.softmax(dim)


def softmax_benchmarks(group: str, x: Operand, dim=-1) -> list[Benchmark]:
    """Forward, and forward with backward."""
    name = f"softmax {x}{'' if dim == -1 else f' over {dim}'}"
    forward = Benchmark(name, group, with_constants(maker(x), dim), softmax_over, ("_softmax",), 2 * x.nbytes)
    return [forward, training(forward, "_softmax_backward_data", 5 * x.nbytes)]


BENCHMARKS = [
    *softmax_benchmarks("model_ops", HIDDEN),
    *softmax_benchmarks("model_ops", bf16(1204224, 49)),
    softmax_benchmarks("other", bf16(302592, 197))[1],
    softmax_benchmarks("other", fp32(32768, 1024))[1],
    softmax_benchmarks("other", bf16(256, 262144))[1],
    softmax_benchmarks("other", fp32(16, 21, 256, 256), 1)[1],
    *softmax_benchmarks("weak", bf16(8192, 4096), 0),
]


def survey(rng):
    return [
        *(softmax_benchmarks("", shapes.matrix(rng, 2**18))[both] for both in (0, 1)),
        softmax_benchmarks("", shapes.block(rng), 1)[1],
        softmax_benchmarks("", shapes.matrix(rng, 2**12), 0)[1],
    ]


def sweeps():
    from tests.benchmark.tuning import candidates

    def passes(x):
        backward = pointwise_benchmark("", "_softmax_backward_data", x, x, constants=(-1, DTYPES[x.dtype]))
        return softmax_benchmarks("", x)[0], backward

    for dtype, widths in (bf16, (49, 100, 197, 128, 1024, 1025, 4096, 5001, 8192)), (fp32, (49, 1024, 8192)):
        for x in (shapes.rows_of(dtype, width) for width in widths):
            yield from (candidates.softmax_row_sweep(case, x) for case in passes(x))
    for x in bf16(256, 262144), bf16(2048, 32768), fp32(1024, 32000):
        yield from map(candidates.stream_sweep, passes(x))
    yield from map(candidates.column_softmax_sweep, softmax_benchmarks("", bf16(8192, 4096), 0))


X = Input(SMALL)


def forward(op, name, x, dim=-1, half_to_float=False):
    def call(x):
        # The float64 reference needs no widening.
        return getattr(torch, HITS[op][0])(x, dim, half_to_float and x.dtype != float64)

    return Case(f"{op} {name}", HITS[op][:1], call, (x,))


def for_both(cases):
    return each([case for op in BOTH for case in cases(op)])


@for_both(
    lambda op: [
        forward(op, "a dim past the last", X, 2),
        forward(op, "a dim before the first", X, -3),
        forward(op, "a second dim of a 0-d tensor", Input(()), 1),
        forward(op, "integers", Input(SMALL, int64)),
        forward(op, "complex", Input(SMALL, complex64)),
        forward(op, "half_to_float of fp32", X, half_to_float=True),
        backward(op, "a dim past the last", X, X, dim=2),
        backward(op, "dtypes that differ", X, Input(SMALL, float64)),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@for_both(lambda op: [forward(op, "fp16", Input(SMALL, float16), half_to_float=True)])
@pytest.mark.usefixtures("each_launcher")
def test_half_to_float_is_served_where_pytorch_has_it(case, device):
    check_served_or_rejected(case, device)


@for_both(
    lambda op: [
        forward(op, "no rows", Input((0, 5))),
        forward(op, "no columns", Input((5, 0))),
        backward(op, "no rows", Input((0, 5)), Input((0, 5))),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@pytest.mark.parametrize(("shape", "dim"), [(SMALL, 1), (WIDE, 1), ((100, 67), 0), ((1100, 24), 0)], ids=str)
def test_a_masked_element_gets_exactly_nothing(shape, dim, block, device):
    """The accuracy rule would let a little of the future into causal attention."""
    x, masked = Input(shape).build(device), Input(shape, torch.bool).build(device)
    for value in (float("-inf"), torch.finfo(x.dtype).min, -1e4):
        leaf = x.masked_fill(masked, value).requires_grad_()
        with block(strict=True) as report:
            y = leaf.softmax(dim)
            (gradient,) = torch.autograd.grad(y, leaf, x)
        assert report.hits == dict.fromkeys(HITS["softmax"], 1)
        assert not y[masked].any() and not gradient[masked].any()


@pytest.mark.gpu
@pytest.mark.usefixtures("one_huge_test_at_a_time")
@pytest.mark.parametrize(("op", "width"), [("softmax", HUGE_WIDTH), ("log_softmax", 50_257)])
def test_softmax_is_right_in_the_first_and_last_rows(op, width, block, device):
    def both_passes(x, upstream):
        y = getattr(x, op)(1)
        return y, getattr(torch, f"_{op}_backward_data")(upstream, y, 1, x.dtype)

    x, ends, upstream = huge_rows(width, device)
    with block(strict=True, exclude="index") as report:
        ours = [result[ends] for result in both_passes(x, upstream)]
    assert report.hits == {f"_{op}": 1, f"_{op}_backward_data": 1}
    x, upstream = x[ends], upstream[ends]
    assert_accurate(moved(ours), moved(both_passes(x, upstream)), both_passes(widened(x), widened(upstream)))
