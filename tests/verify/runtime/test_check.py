"""check=True finds wrong kernels, and leaves right ones and the program alone."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import triton

from tests.verify.compare import assert_identical, each, repeatable_arguments
from tests.verify.inputs import replicate
from tests.verify.op_rows import sample
from xpu_extension import extend

pytestmark = [pytest.mark.usefixtures("registry"), pytest.mark.filterwarnings("ignore:.*check failed")]


@triton.jit
def slightly_wrong(a, b):
    return a * b * 1.02


def register_wrong(overload):
    @extend.planner(overload)
    def plan(plan, a, b):
        return extend.elementwise(plan, slightly_wrong, [a, b], a.dtype, in_place=overload == "mul_.Tensor")


@pytest.mark.usefixtures("each_launcher")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", ["mul", "mul_"])
def test_a_wrong_kernel_is_reported_with_a_program_that_repeats_it(op, dtype, block, device, capsys):
    register_wrong(f"{op}.Tensor")
    x, y = torch.randn(9, 40, device=device, dtype=dtype).t(), torch.randn(9, device=device, dtype=dtype)
    with pytest.warns(RuntimeWarning, match=f"check failed for {op}.Tensor"), block(check=True) as report:
        getattr(x, op)(y), getattr(x, op)(y), x + y
    (mismatch,) = report.mismatches
    name = str(dtype).removeprefix("torch.")
    assert (mismatch.op, mismatch.calls) == (f"{op}.Tensor", 2)
    assert mismatch.arguments == f"{name} (40, 9) strides (1, 40), {name} (9,) strides (1,)"
    assert "by up to 0.02" in mismatch.error
    assert "Checked 3 calls against PyTorch: 2 differed" in str(report) and str(mismatch) in str(report)
    assert pickle.loads(pickle.dumps(report)).mismatches == [mismatch]

    scope = {}
    exec(mismatch.reproduction, scope)
    assert [found.arguments for found in scope["report"].mismatches] == [mismatch.arguments]


def spoil_one(x):
    y = x.tanh()
    y[0, 0] = float("nan")
    return y


@pytest.mark.usefixtures("each_launcher")
@pytest.mark.parametrize(
    ("overload", "kernel", "call", "error"),
    [
        ("tanh", lambda x: x.tanh().contiguous(), torch.tanh, "strides (6, 1)"),
        ("tanh", lambda x: x.tanh().double(), torch.tanh, "is torch.float64"),
        ("tanh", lambda x: x.tanh_().clone(), torch.tanh, "argument 0, after the call,"),
        ("tanh", lambda x: x.half().tanh().float(), torch.tanh, "from float64 we are"),
        ("tanh", spoil_one, torch.tanh, "NaN"),
        ("argmax", lambda x, *rest: x.argmin(*rest), lambda x: x.argmax(0), "differs in 6 of 6"),
        ("argmax", lambda x, *rest: x.argmax(), lambda x: x.argmax(5), "PyTorch raises IndexError"),
        ("equal", lambda a, b: False, lambda x: torch.equal(x, x), "is False"),
    ],
)
def test_each_kind_of_mismatch(overload, kernel, call, error, block, device):
    extend.function(overload)(kernel)
    x = torch.randn(6, 5, device=device).t()
    with block(check=True) as report:
        call(x)
    (mismatch,) = report.mismatches
    assert error in mismatch.error


@each(sample(14, lambda case: not case.gpu))
def test_right_kernels_pass_and_give_what_they_give_unchecked(case, block, device):
    args, results = repeatable_arguments(case, device), []
    for check in (False, True):
        torch.manual_seed(1)
        copies = replicate(args)
        with block(check=check) as report:
            results.append((case.call(*copies), torch.rand(3, device=device)))
    assert not report.mismatches, report
    assert f"Checked {report.hits.total()} calls" in str(report)
    assert_identical(*results)


@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_cancellation_is_no_mismatch(scale, block, device):
    with block(check=True) as report:
        for _ in range(8):
            x = (scale * torch.randn(64, 96, device=device)).requires_grad_()
            F.layer_norm(x, (96,)).sum().backward()
    assert report.hits["native_layer_norm_backward"] == 8
    assert not report.mismatches, report


def test_under_autocast_and_inference_mode(block, device):
    x, target = torch.randn(6, 50, device=device), torch.arange(6, device=device)
    with block(check=True) as report, torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        F.cross_entropy(F.layer_norm(x @ x.t(), (6,)).add_(1), target)
    assert report.hits["cross_entropy"] and not report.mismatches, report


def test_a_random_op_is_counted_as_not_checked(block, x):
    extend.function("bernoulli_.float")(lambda x, p, generator: x.bernoulli_(p))
    with block(check=True) as report:
        x.bernoulli_(0.5)
    assert "Not checked: 1 random calls" in str(report) and not report.mismatches


@pytest.mark.gpu
@pytest.mark.usefixtures("each_launcher")
def test_graph_capture_is_not_checked(block, x):
    graph = torch.cuda.CUDAGraph()
    with block(check=True, include="add") as report, torch.cuda.graph(graph):
        y = x + x
    graph.replay()
    assert y.tolist() == [[2.0] * 8] * 4
    assert "Not checked: 1 calls during graph capture" in str(report)
