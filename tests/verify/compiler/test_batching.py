"""Small casts share a launch, where moving them changes no value."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import xpu_extension
from tests.verify.compiler.harness import check_function, compiled, planned_offline
from xpu_extension._compiler import batching


def kernels_of(function, arguments):
    return [variant.kernel.__name__ for variant in planned_offline(function, arguments).variants]


def chain(x, *weights):
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        x = F.linear(x, weight.to(x.dtype), bias.to(x.dtype))
    return x


def layers(widths):
    shapes = [shape for inputs, outputs in itertools.pairwise(widths) for shape in ((outputs, inputs), outputs)]
    return [torch.randn(4, widths[0]).bfloat16(), *[(torch.randn(shape) / 4).requires_grad_() for shape in shapes]]


@pytest.mark.parametrize("widths", [(8, 16, 8), (5, 3, 41, 33, 7, 2)])
def test_the_weights_and_their_gradients_are_right(widths, device):
    check_function(chain, lambda: layers(widths), device)


def test_eight_share_a_launch_each_way():
    kernels = kernels_of(chain, layers([16] * 9))
    assert kernels[:2] == ["multi_copy"] * 2 and kernels.count("multi_copy") == 3  # a bias's sum does its own cast


def overwritten(a, b):
    before = a.half()
    a.add_(1)
    return before, b.half(), a.half()


def used_at_once(a, b):
    first = (a @ b).half()
    return first, (first @ first).float(), (b @ a).half(), (a @ a).half()


# The function, and how many launches are batches.
CASES = {
    "two inputs": (lambda a, b: (a.half(), b.half()), 1),
    "transposed": (lambda a, b: (a.t().half(), b.half()), 1),
    "one alone": (lambda a, b: (a.half(), b.sin()), 0),
    "unlike dtypes": (lambda a, b: (a.half(), b.bfloat16()), 0),
    "a slice": (lambda a, b: (a[1:].half(), b.half()), 0),
    "into another layout": (lambda a, b: (a.t().to(torch.half, memory_format=torch.contiguous_format), b.half()), 0),
    "through a narrower dtype": (lambda a, b: (a.bfloat16().half(), b.bfloat16().half()), 0),
    "an input that is overwritten": (overwritten, 0),
    "a result that a product takes": (used_at_once, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_only_whole_casts_that_can_move_are_batched(name, device):
    function, batches = CASES[name]
    given = [torch.randint(-3, 4, (8, 8)).float() for _ in range(2)]
    assert kernels_of(function, given).count("multi_copy") == batches
    ours, theirs = [[one.to(device, copy=True) for one in given] for _ in range(2)]
    with xpu_extension.use_open_triton(device=device.type, strict=True):
        found = compiled(function)(*ours)
    torch.testing.assert_close((found, ours), (function(*theirs), theirs), rtol=0, atol=0, check_stride=True)


def casts(a, b):
    return a.half(), b.half()


def test_a_batch_is_a_group_to_explain_and_the_report(device):
    ours = xpu_extension.compile(casts)
    with xpu_extension.use_open_triton(device=device.type, check=True) as report:
        ours(*[torch.randn(8).to(device) for _ in range(2)])
    (graph,) = xpu_extension.explain(ours).graphs
    assert [(group.form, len(group.ops)) for group in graph.groups] == [("map", 2)]
    assert not graph.not_fused
    assert report.hits["fused_group"] == 1
    assert not report.mismatches


def test_check_finds_a_wrong_batch(device, monkeypatch):
    copy_slices = batching.copy_slices
    monkeypatch.setattr(
        batching, "copy_slices", lambda plan, pairs: copy_slices(plan, [(to, pairs[0][1]) for to, _ in pairs])
    )
    given = [torch.randn(8).to(device) for _ in range(2)]
    with (
        pytest.warns(RuntimeWarning, match="check failed"),
        xpu_extension.use_open_triton(device=device.type, check=True) as report,
    ):
        compiled(casts)(*given)
    assert len(report.mismatches) == 1


def test_large_casts_and_those_of_changing_size_keep_their_own_launch():
    assert "multi_copy" not in kernels_of(casts, [torch.empty(2**22 + 8) for _ in range(2)])
    changing = [torch.empty(24) for _ in range(2)]
    torch._dynamo.mark_dynamic(changing[0], 0)
    assert "multi_copy" not in kernels_of(casts, changing)
