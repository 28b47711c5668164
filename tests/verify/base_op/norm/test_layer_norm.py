"""Layer norm and its backward, whose cases also cover the layouts of the row kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

from tests.benchmark.case import EPS, Benchmark, Operand, bf16, fp16, fp32, maker, training
from tests.benchmark.tuning import shapes
from tests.verify.compare import (
    Case,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    each,
    gradients,
    saving,
)
from tests.verify.huge_inputs import HUGE_WIDTH
from tests.verify.inputs import (
    CHANNELS_LAST,
    DENSE,
    FLOATS,
    INF,
    NAN,
    TRANSPOSED,
    Input,
    leaf,
    meta,
    optional_leaf,
    short_name,
)
from tests.verify.op_rows import HugeNorm, OpInfo, PlannerCall
from tests.verify.random_inputs import random_layouts, random_parameter, random_rows
from tests.verify.reference import widened
from xpu_extension import use_open_triton

pytestmark = pytest.mark.usefixtures("each_launcher")

FORWARD, BACKWARD = "native_layer_norm", "native_layer_norm_backward"


def forward_and_backward(x, normalized_shape, weight, bias, eps, upstream):
    y, mean, rstd = torch.native_layer_norm(x, normalized_shape, weight, bias, eps)
    return y, mean, rstd, gradients(y, (x, weight, bias), upstream)


def norm(name, shape, dtype=float32, *, dims=1, eps=1e-5, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks):
    """Both passes over the last `dims` dimensions. The four tensors are given as options for `Input`, or None."""
    normalized_shape = shape[-dims:]
    parameters = (optional_leaf(normalized_shape, dtype, options) for options in (weight, bias))
    args = (optional_leaf(shape, dtype, x), normalized_shape, *parameters, eps, Input(shape, dtype, **upstream))
    return Case(f"layer_norm {name}", (FORWARD, BACKWARD), forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return norm(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


def forward(name, x):
    width = x.shape[-1:]
    args = (x, width, Input(width, x.dtype), Input(width, x.dtype))
    return Case(f"layer_norm forward {name}", (FORWARD,), F.layer_norm, args)


def backward(mask, shape):
    """The backward op on its own, with the statistics that PyTorch's forward saved."""

    def build(device):
        upstream, x, weight, bias = (Input(size).build(device) for size in (shape, shape, shape[-1:], shape[-1:]))
        _, mean, rstd = torch.native_layer_norm(x, shape[-1:], weight, bias, 1e-5)
        return upstream, x, shape[-1:], mean, rstd, weight, bias, mask

    name = f"layer_norm backward {shape} mask {''.join(str(int(bit)) for bit in mask)}"
    return Case(name, (BACKWARD,), torch.ops.aten.native_layer_norm_backward, build)


WIDTHS = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(sized(shape, edge=True) for shape in [(5, 1), (301, 7), (1, 100), (67, 100), (9, 1025), (3, 8200), (2, 33_001)]),
    sized((301, 3), bfloat16),
    sized((7, 5001), bfloat16, edge=True),
    sized((1031, 16), bfloat16),
    sized((300, 128), float16),
    sized((9, 4096), bfloat16),
    sized((4, 4096)),
    sized((5, 8192), bfloat16),
    sized((3, 8192), float64),
    sized((9, 8208), bfloat16),
    sized((1, 32_768), bfloat16),
    sized((5, 32_784), float16),
    sized((2, 33_001), float64),
]

RANKS = [
    norm("rank 1", (100,)),
    norm("rank 3", (52, 7, 64)),
    norm("rank 5", (2, 3, 1, 5, 64)),
    norm("over two dims", (5, 3, 8, 16), dims=2),
    norm("over every dim", (3, 5, 7), dims=3),
]

OPTIONS = [
    norm("weight only", (67, 100), bias=None),
    norm("bias only", (67, 100), weight=None),
    norm("no parameters", (67, 100), weight=None, bias=None),
    norm("wide, no parameters", (2, 33_001), weight=None, bias=None),
    norm("frozen input", (67, 100), x={"grad": False}),
    norm("eps 0.1", (67, 100), eps=0.1),
    norm("eps 0", (67, 100), eps=0.0),
    norm("eps in fp64", (37, 768), float64, x={"std": 1e-3}),
    *(backward(mask, (67, 100)) for mask in itertools.product([False, True], repeat=3) if any(mask)),
    *(backward(mask, (2, 33_001)) for mask in [(True, False, False), (False, True, False), (False, False, True)]),
]

LAYOUTS = [
    norm("transposed input", (67, 100), x={"order": TRANSPOSED}, edge=True),
    norm("transposed gradient", (67, 100), upstream={"order": TRANSPOSED}),
    norm("gradient of a sum", (67, 100), upstream={"steps": (0, 0)}),
    norm("gradient of a mean over rows", (67, 100), upstream={"steps": (0, 1)}),
    norm("expanded input", (67, 100), x={"steps": (0, 1)}),
    norm("every second column", (67, 100), x={"steps": (1, 2)}, upstream={"steps": (2, 1)}),
    norm("strided parameters", (67, 100), weight={"steps": (2,)}, bias={"steps": (0,)}),
    norm("padded rows", (37, 768), bfloat16, x={"pad": 1}, upstream={"pad": 8}),
    norm("misaligned", (37, 768), bfloat16, x={"offset": 1}, weight={"offset": 3}, upstream={"offset": 5}, edge=True),
    norm("batch and sequence swapped", (5, 13, 64), x={"order": (1, 0, 2)}, upstream={"order": (2, 0, 1)}),
    norm("channels moved last", (2, 7, 9, 48), x={"order": (0, 3, 1, 2)}),
    norm("channels_last over three dims", (3, 6, 5, 7), dims=3, x={"order": CHANNELS_LAST}),
    norm("transposed parameters", (5, 8, 16), dims=2, weight={"order": TRANSPOSED}, bias={"order": TRANSPOSED}),
    sized((22, 12_296), bfloat16),
    norm("wide and transposed", (3, 33_001), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}),
]

VALUES = [
    # Rounding the mean moves a whole row at once, so these need many rows for a fair average.
    norm("mean 100, deviation 0.01", (600, 100), x={"mean": 100.0, "std": 0.01}),
    norm("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    norm("tiny values", (67, 100), x={"std": 1e-20}),
    norm("an outlier first in each row", (37, 768), x={"put": (((..., 0), 1000.0),)}),
    norm("bf16 parameter gradients over many rows", (4096, 32), bfloat16, upstream={"mean": 1.0}),
    norm("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    norm("nan in one gradient", (67, 100), upstream={"put": (((66, 99), NAN),)}),
    forward("inf in one row", Input((67, 100), put=(((3, 0), INF), ((5, 99), -INF)))),
    forward("nan in one wide row", Input((2, 33_001), put=(((0, 33_000), NAN),))),
]

LARGE = [
    *(
        sized(shape, bfloat16, gpu=True)
        for shape in [(16384, 768), (4096, 4096), (2048, 8192), (3001, 5001), (1201, 12_288), (500, 32_768)]
    ),
    sized((16384, 128), bfloat16, gpu=True),
    sized((131_072, 128), bfloat16, gpu=True),
    sized((401, 40_001), float16, gpu=True),
    sized((100, 151_552), bfloat16, gpu=True),
    sized((16384, 1024), gpu=True),
    sized((1001, 32768), bfloat16, gpu=True),
    sized((515, 9000), gpu=True),
    norm("wide, large, no parameters", (700, 20_000), float16, weight=None, bias=None, gpu=True),
    sized((1024, 8192), gpu=True),
    sized((300, 33_001), gpu=True),
    sized((600, 4096), float64, gpu=True),
    sized((2, 4_200_001), gpu=True),
    sized((2_200_001, 8), gpu=True),
    norm("large transposed", (4096, 4096), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}, gpu=True),
    norm("large permuted", (8, 2048, 768), x={"order": (1, 0, 2)}, upstream={"steps": (0, 0, 0)}, gpu=True),
    norm("large mean 100, deviation 0.01", (1024, 4096), x={"mean": 100.0, "std": 0.01}, gpu=True),
    norm("wide mean 100, deviation 0.01", (300, 33_001), x={"mean": 100.0, "std": 0.01}, gpu=True),
]

CASES = WIDTHS + RANKS + OPTIONS + LAYOUTS + VALUES + LARGE

OPINFO = [OpInfo("native_layer_norm", FORWARD, (float32,)), OpInfo("nn.functional.layer_norm", FORWARD, (bfloat16,))]


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def layer_norm_backward(grad, x, weight, bias, mean, rstd):
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, bias, [True] * 3)


GRADIENTS = [Case("layer_norm", (FORWARD, BACKWARD), layer_norm, (leaf(3, 5), leaf(5), leaf(5)))]

SAVING = saving("layer_norm", (FORWARD, BACKWARD), layer_norm, (67, 100), parameters=2)


def huge_passes(x, upstream, weight, kept=slice(None)):
    y, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    y = y[kept]
    x_gradient, *parameter_gradients = torch.ops.aten.native_layer_norm_backward(
        upstream, x, weight.shape, mean, rstd, weight, weight, (True, True, True)
    )
    return y, x_gradient[kept], *parameter_gradients


HUGE = [HugeNorm("layer_norm", huge_passes, FORWARD, width) for width in (HUGE_WIDTH, 65_536)]

OFFSETS = {
    "layer_norm input": lambda offset: norm("", (37, 768), bfloat16, x={"offset": offset}),
    "layer_norm weight": lambda offset: norm("", (37, 768), bfloat16, weight={"offset": offset}),
}


def backward_on_meta(x, weight):
    statistics = meta(len(x), 1, dtype=torch.promote_types(x.dtype, float32))
    return layer_norm_backward(x, x, weight, weight, statistics, statistics)


PLANNER_CALLS = [
    PlannerCall("layer norm", lambda x, row: layer_norm(x, row, row), scratch=True),
    PlannerCall("layer norm backward", backward_on_meta, scratch=True),
]


def random_layer_norm(rng):
    shape = random_rows(rng)
    dims = rng.randint(1, min(3, len(shape)))
    weight, bias = (random_parameter(rng, dims) for _ in range(2))
    layouts = random_layouts(rng, shape, "x", "upstream")
    return norm("", shape, rng.choice(FLOATS), dims=dims, weight=weight, bias=bias, **layouts)


RANDOM = {random_layer_norm: 12}


def layer_norm_benchmark(group: str, x: Operand) -> Benchmark:
    row = Operand(x.dtype, x.sizes[-1:])
    moved = 2 * x.nbytes + 2 * row.nbytes
    return Benchmark(f"layer_norm {x}", group, maker(x, row, row), layer_norm, ("native_layer_norm",), moved)


def layer_norm_backward_benchmark(group: str, x: Operand) -> Benchmark:
    row = Operand(x.dtype, x.sizes[-1:])

    def make(device, small=False):
        grad, inputs, weight, bias = maker(x, x, row, row)(device, small)
        _, mean, rstd = torch.native_layer_norm(inputs, weight.shape, weight, bias, EPS)
        return grad, inputs, weight, bias, mean, rstd

    moved = 3 * x.nbytes + 3 * row.nbytes + 2 * fp32(*x.sizes[:-1]).nbytes
    return Benchmark(
        f"layer_norm_backward {x}", group, make, layer_norm_backward, ("native_layer_norm_backward",), moved
    )


def layer_norm_training_benchmark(group: str, x: Operand) -> Benchmark:
    return training(layer_norm_benchmark(group, x), "native_layer_norm_backward", 5 * x.nbytes)


BENCHMARKS = [
    *(
        build("core", x)
        for x in (
            bf16(32768, 768),
            fp32(16384, 1024),
            bf16(8192, 4096),
            bf16(4096, 8192),
            bf16(1024, 32768),
            bf16(262144, 128),
            bf16(8192, 5001),
        )
        for build in (layer_norm_benchmark, layer_norm_backward_benchmark)
    ),
    layer_norm_benchmark("other", bf16(128, 96, 56, 56, layout=(0, 2, 3, 1))),
    layer_norm_backward_benchmark("other", bf16(401408, 96)),
    layer_norm_training_benchmark("other", fp16(100352, 384)),
    layer_norm_benchmark("other", fp32(12345, 1536)),
    layer_norm_backward_benchmark("other", bf16(6000, 5120)),
    layer_norm_benchmark("other", bf16(2048, 12288)),
    layer_norm_backward_benchmark("other", bf16(2048, 12288)),
    layer_norm_benchmark("other", fp32(24, 1048576)),
    layer_norm_backward_benchmark("other", bf16(2048, 1024)),
    layer_norm_backward_benchmark("other", fp32(24, 1048576)),
    *(layer_norm_benchmark("weak", x) for x in (bf16(401408, 96), fp32(200704, 96))),
    *(
        layer_norm_backward_benchmark("weak", x)
        for x in (bf16(1536, 32768), bf16(3072, 16384), fp32(2048, 12288), bf16(4096, 1280))
    ),
]


def survey(rng):
    return [build("", shapes.matrix(rng)) for build in (layer_norm_benchmark, layer_norm_backward_benchmark)]


def sweeps():
    from tests.benchmark.tuning import candidates
    from xpu_extension.ops.engines.rows import RowTile
    from xpu_extension.ops.norm.kernels import wide_row_backward

    for x in bf16(401408, 96), fp32(200704, 96):
        thirds = [RowTile(rows, 32, threads, 3) for rows in (16, 32, 64, 128) for threads in (64, 128, 256)]
        sweep = candidates.row_forward_sweep(layer_norm_benchmark("", x), x)
        yield sweep._replace(candidates=[*sweep.candidates, *thirds])
    tiles = [wide_row_backward.WideTile(rows, threads) for rows in (2, 4, 8) for threads in (128, 256, 512)]
    for x in bf16(1536, 32768), bf16(2048, 12288), fp32(2048, 12288):
        yield candidates.Sweep(layer_norm_backward_benchmark("", x), [(wide_row_backward, "wide_tile")], tiles)
    widths = 128, 192, 384, 768, 1536, 4096, 1001, 3001, 5001, 5120, 8192, 12288
    matrices = [shapes.rows_of(bf16, width) for width in widths]
    matrices += [shapes.rows_of(fp32, width) for width in (256, 1024, 4096)]
    permuted = [bf16(*shape, layout=(0, 2, 3, 1)) for shape in [(128, 96, 56, 56), (128, 384, 28, 28)]]
    for x in matrices:
        yield candidates.row_backward_sweep(layer_norm_backward_benchmark("", x), x)
    for x in [*matrices, shapes.rows_of(bf16, 32768), *permuted]:
        yield candidates.row_forward_sweep(layer_norm_benchmark("", x), x)
    yield candidates.row_sums_sweep(layer_norm_backward_benchmark("", bf16(1024, 32768)))
    yield candidates.split_sweep(layer_norm_benchmark("", fp32(24, 1048576)))


def call(name, x, normalized_shape, weight=None, bias=None, **marks):
    return Case(name, (FORWARD,), torch.native_layer_norm, (x, normalized_shape, weight, bias, 1e-5), **marks)


@each(
    [
        call("no normalised dims", Input((4, 8)), ()),
        call("wrong width", Input((4, 8)), (7,)),
        call("too many normalised dims", Input((8,)), (1, 8)),
        call("0-d input", Input(()), (1,)),
        call("wrong weight size", Input((4, 8)), (8,), Input((7,))),
        call("wrong weight rank", Input((4, 8)), (8,), Input((1, 8))),
        call("flat bias", Input((4, 2, 4)), (2, 4), None, Input((8,))),
        call("integers", Input((4, 8), torch.int32), (8,)),
        call("complex", Input((4, 8), torch.complex64), (8,)),
        call("fp64 weight on fp32", Input((4, 8)), (8,), Input((8,), float64)),
        call("bf16 bias on fp32", Input((4, 8)), (8,), Input((8,)), Input((8,), bfloat16)),
        call("weight on the CPU", Input((4, 8)), (8,), Input((8,), on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_backward_rejects_a_wrong_normalised_shape(device):
    x, statistics = Input((4, 8)), Input((4, 1))
    args = (x, x, (7,), statistics, statistics, None, None, (True, False, False))
    check_rejected(Case("wrong width", (BACKWARD,), torch.ops.aten.native_layer_norm_backward, args), device)


def test_backward_with_nothing_wanted_returns_nothing(device):
    case = backward((False, False, False), (67, 100))
    args = case.build(device)
    with use_open_triton(device=device.type, strict=True):
        gradients = case.call(*args)
    assert gradients == (None, None, None)


def test_no_rows_fall_back_even_when_strict(device):
    case = Case("no rows", (FORWARD,), F.layer_norm, (Input((3, 0, 2520)), (2520,), Input((2520,))))
    check_declined(case, device, "empty tensor", strict=True)


def test_half_input_with_fp32_parameters(device):
    x, parameter = Input((37, 768), bfloat16, grad=True), Input((768,), grad=True)
    args = (x, (768,), parameter, parameter, 1e-5, Input((37, 768), bfloat16))
    check_served_or_rejected(Case("mixed", (FORWARD,), forward_and_backward, args), device)


def test_autocast_gives_natives_dtypes(device):
    def linear_then_norm(x, matrix, weight, bias, upstream):
        with torch.autocast(device.type, bfloat16):
            y = F.layer_norm(x @ matrix, (100,), weight, bias)
        return y, torch.autograd.grad(y, (x, weight, bias), upstream.to(y.dtype))

    parameter = Input((100,), grad=True)
    args = (Input((67, 16), grad=True), Input((16, 100)), parameter, parameter, Input((67, 100)))
    check(Case("autocast", (FORWARD, BACKWARD), linear_then_norm, args), device)


@pytest.mark.parametrize(("width", "dtype"), [(1, float32), (100, float32), (5001, bfloat16), (33_001, float32)])
def test_constant_rows_give_exactly_the_bias(width, dtype, device):
    x = torch.tensor([0.0, 0.1, -7.3, 1234.567], dtype=dtype, device=device)[:, None].repeat(1, width)
    weight, bias = (Input((width,), dtype).build(device) for _ in range(2))
    with use_open_triton(device=device.type, strict=True) as report:
        y = F.layer_norm(x, (width,), weight, bias)
    assert report.hits[FORWARD] == 1
    assert torch.equal(y, bias.expand_as(y))


@pytest.mark.parametrize("width", [100, 5001, 33_001])
def test_variance_survives_a_large_mean(width, device):
    x = Input((3, width), mean=100.0, std=0.01).build(device)
    with use_open_triton(device=device.type, strict=True) as report:
        _, _, rstd = torch.native_layer_norm(x, (width,), None, None, 0.0)
    assert report.hits[FORWARD] == 1
    variance = widened(x).var(1, correction=0, keepdim=True)
    torch.testing.assert_close(widened(rstd) ** -2, variance, rtol=1e-3, atol=0)


def test_a_cached_plan_takes_each_calls_eps(device):
    for eps in (1e-5, 1.0, 1e-12):
        check(norm("eps", (67, 100), eps=eps, x={"std": 0.01}), device)
