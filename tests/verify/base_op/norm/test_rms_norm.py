"""RMS norm and its backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, nn

from tests.benchmark.case import EPS, Benchmark, Operand, bf16, maker
from tests.verify.compare import Case, check, check_declined, check_rejected, each, gradients, saving
from tests.verify.huge_inputs import HUGE_WIDTH
from tests.verify.inputs import DENSE, FLOATS, NAN, TRANSPOSED, Input, leaf, optional_leaf, short_name
from tests.verify.op_rows import HugeNorm, OpInfo, PlannerCall
from tests.verify.random_inputs import random_layouts, random_parameter, random_rows

pytestmark = pytest.mark.usefixtures("each_launcher")

FORWARD, BACKWARD = HITS = "_fused_rms_norm", "_fused_rms_norm_backward"
HEAD_ORDERS = [(0, 2, 1, 3), (1, 0, 2, 3)]


def forward_and_backward(x, normalized_shape, weight, eps, upstream):
    y = F.rms_norm(x, normalized_shape, weight, eps)
    results = gradients(y, (x, weight), upstream)
    # PyTorch has no CPU backward kernel whose strides could be matched: there they come from a chain of other ops.
    return y, [result.clone(memory_format=torch.contiguous_format) for result in results] if x.is_cpu else results


def rms(name, shape, dtype=float32, *, dims=1, eps=1e-5, x=DENSE, weight=DENSE, upstream=DENSE, **marks):
    """Both passes over the last `dims` dimensions. The tensors are given as options for `Input`, or None."""
    x, weight = optional_leaf(shape, dtype, x), optional_leaf(shape[-dims:], dtype, weight)
    args = (x, shape[-dims:], weight, eps, Input(shape, dtype, **upstream))
    return Case(f"rms_norm {name}", HITS, forward_and_backward, args, **marks)


def sized(shape, dtype=float32, **marks):
    return rms(f"{shape} {short_name(dtype)}", shape, dtype, **marks)


def saved(dtype):
    args = (Input((37, 768), dtype), (768,), Input((768,), dtype), 1e-5)
    return Case(f"rms_norm statistics {short_name(dtype)}", (FORWARD,), torch.ops.aten._fused_rms_norm, args)


def per_head(shape, order, **marks):
    return rms(f"{shape} gradient permuted {order}", shape, bfloat16, upstream={"order": order}, **marks)


CASES = [
    *(sized((37, 768), dtype) for dtype in FLOATS),
    *(saved(dtype) for dtype in (float32, bfloat16)),
    *(sized(shape, edge=True) for shape in [(301, 7), (67, 100), (2, 33_001)]),
    sized((7, 5001), bfloat16, edge=True),
    sized((5, 8192), bfloat16),
    rms("rank 1", (100,)),
    rms("rank 3", (52, 7, 64)),
    rms("over two dims", (5, 3, 8, 16), dims=2),
    rms("no weight", (67, 100), weight=None),
    rms("frozen input", (67, 100), x={"grad": False}),
    rms("frozen weight", (67, 100), weight={"grad": False}),
    rms("eps None", (67, 100), eps=None),
    rms("eps 0.1", (67, 100), eps=0.1),
    rms("eps in fp64", (37, 768), float64, x={"std": 1e-3}),
    rms("transposed", (67, 100), x={"order": TRANSPOSED}, upstream={"order": TRANSPOSED}),
    rms("gradient of a sum, strided weight", (67, 100), weight={"steps": (2,)}, upstream={"steps": (0, 0)}),
    *(per_head((2, 4, 3, 8), order, edge=True) for order in HEAD_ORDERS),
    rms("a mean that must not be removed", (67, 100), x={"mean": 3.0}),
    rms("fp16 whose squares overflow", (37, 768), float16, x={"std": 1000.0}),
    rms("a row of zeros", (67, 100), x={"put": ((3, 0.0),)}),
    rms("nan in one row", (67, 100), x={"put": (((3, 5), NAN),)}),
    rms("bf16 weight gradient over many rows", (4096, 32), bfloat16, x={"mean": 1.0}, upstream={"mean": 1.0}),
    *(sized(shape, bfloat16, gpu=True) for shape in [(4096, 4096), (16384, 128), (100, 151_552)]),
    *(per_head((4, 2048, 16, 128), order, gpu=True) for order in HEAD_ORDERS),
]

OPINFO = [OpInfo("nn.functional.rms_norm", FORWARD, (float32,), errors_reach=False)]


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def rms_norm_backward(grad, x, weight, rstd):
    return torch.ops.aten._fused_rms_norm_backward(grad, x, weight.shape, rstd, weight, [True] * 2)


GRADIENTS = [Case("rms_norm", HITS, rms_norm, (leaf(3, 5), leaf(5)))]

SAVING = saving("rms_norm", HITS, rms_norm, (67, 100), parameters=1)


def huge_passes(x, upstream, weight, kept=slice(None)):
    if x.is_cpu:  # a reference, and PyTorch has no backward kernel there
        y = F.rms_norm(x.requires_grad_(), weight.shape, weight.requires_grad_(), 1e-5)
        return y, *torch.autograd.grad(y, (x, weight), upstream)
    y, rstd = torch.ops.aten._fused_rms_norm(x, weight.shape, weight, 1e-5)
    y = y[kept]
    x_gradient, weight_gradient = torch.ops.aten._fused_rms_norm_backward(
        upstream, x, weight.shape, rstd, weight, (True, True)
    )
    return y, x_gradient[kept], weight_gradient


HUGE = [HugeNorm("rms_norm", huge_passes, FORWARD, HUGE_WIDTH)]

OFFSETS = {"rms_norm": lambda offset: rms("", (37, 768), bfloat16, x={"offset": offset})}

PLANNER_CALLS = [PlannerCall("rms norm", lambda x, row: F.rms_norm(x, row.shape, row))]


def random_rms_norm(rng):
    # Below rank 4, because PyTorch composes the norm of a channels_last input from other ops.
    shape = random_rows(rng, leading=2)
    dims = rng.randint(1, len(shape))
    layouts = random_layouts(rng, shape, "x", "upstream")
    return rms("", shape, rng.choice(FLOATS), dims=dims, weight=random_parameter(rng, dims), **layouts)


RANDOM = {random_rms_norm: 3}


def rms_norm_benchmark(group: str, x: Operand) -> Benchmark:
    make = maker(x, Operand(x.dtype, x.sizes[-1:]))
    return Benchmark(f"rms_norm {x}", group, make, rms_norm, ("_fused_rms_norm",), 2 * x.nbytes)


def rms_norm_backward_benchmark(group: str, grad: Operand) -> Benchmark:
    """The layout is the upstream gradient's alone."""

    def make(device, small=False):
        upstream, weight = maker(grad, Operand(grad.dtype, grad.sizes[-1:]))(device, small)
        x = torch.randn_like(upstream, memory_format=torch.contiguous_format)
        return upstream, x, weight, torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)

    overloads = ("_fused_rms_norm_backward",)
    return Benchmark(f"rms_norm_backward {grad}", group, make, rms_norm_backward, overloads, 3 * grad.nbytes)


BENCHMARKS = [
    *(
        build("norms", x)
        for x in (bf16(8192, 4096), bf16(524288, 128))
        for build in (rms_norm_benchmark, rms_norm_backward_benchmark)
    ),
    rms_norm_backward_benchmark("other", bf16(8, 32, 2048, 128, layout=(0, 2, 1, 3))),
]


@each(
    [
        Case("no normalised dims", (), F.rms_norm, (Input((4, 8)), ())),
        Case("wrong width", (), F.rms_norm, (Input((4, 8)), (7,))),
        Case("wrong weight size", (), F.rms_norm, (Input((4, 8)), (8,), Input((7,)))),
        Case("integers", (FORWARD,), F.rms_norm, (Input((4, 8), torch.int32), (8,))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_no_rows_fall_back_even_when_strict(device):
    case = Case("no rows", (FORWARD,), F.rms_norm, (Input((3, 0, 2520)), (2520,), Input((2520,))))
    check_declined(case, device, "empty tensor", strict=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_default_eps_is_natives(dtype, block, device):
    # Rows whose mean square is about eps. The float64 reference has another eps, so it cannot judge this.
    x = Input((37, 768), dtype, std=torch.finfo(torch.promote_types(dtype, float32)).eps ** 0.5).build(device)
    module = nn.RMSNorm(768, device=device, dtype=dtype)
    with block(strict=True) as report:
        y = module(x)
    assert report.hits[FORWARD] == 1
    torch.testing.assert_close(y, module(x))


def test_a_cached_plan_takes_each_calls_eps(device):
    for eps in (1e-5, 1.0, None, 1e-12):
        check(rms("eps", (67, 100), eps=eps, x={"std": 0.01}), device)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_half_input_with_an_fp32_weight_is_served_as_the_ops_that_pytorch_composes(device):
    args = (Input((37, 768), bfloat16), (768,), Input((768,)), 1e-5)
    check(Case("mixed", ("mean.dim", "mul.Tensor"), F.rms_norm, args), device)


def test_autocast_gives_natives_dtypes(device):
    def norm_then_linear(x, weight, matrix, upstream):
        with torch.autocast(device.type, bfloat16):
            normalised = F.rms_norm(x, (100,), weight, 1e-5)
            y = normalised @ matrix
        return normalised, y, torch.autograd.grad(y, (x, weight), upstream.to(y.dtype))

    args = (Input((67, 100), grad=True), Input((100,), grad=True), Input((100, 16)), Input((67, 16)))
    check(Case("autocast", HITS, norm_then_linear, args), device)
