"""The kinds of fault that a fused group could have."""

import pytest
import torch
import torch.nn.functional as F

import xpu_extension
from tests.verify.compiler.harness import assert_fused, check_function, compiled
from tests.verify.fresh_process import run_in_fresh_process

HALF = torch.bfloat16


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@pytest.fixture
def fused(block):
    """Runs a function compiled, and asserts that groups computed it."""

    def run(function, *arguments):
        with block() as report:
            results = compiled(function)(*arguments)
        assert_fused(report)
        return results

    return run


@pytest.mark.parametrize(("shape", "dim"), [((9, 300), 1), ((3000, 9), 0), ((2, 20000), 1)], ids=str)
def test_the_variance_does_not_cancel(shape, dim, device, fused):
    x = (100 + 0.01 * torch.randn(shape)).to(device)
    torch.testing.assert_close(
        fused(lambda x: x.var(dim), x).cpu(), x.cpu().double().var(dim).float(), rtol=1e-4, atol=0
    )


def test_a_constant_row_normalises_to_zeros(device, fused):
    x = torch.randn(64, 1, device=device).expand(-1, 13).contiguous()
    assert not fused(lambda x: torch.layer_norm(x, (13,)), x).any()


def test_half_precision_is_summed_in_single(device):
    def build():
        return [(torch.rand(4096, 16) + 1).to(HALF) for _ in range(2)]

    check_function(lambda g, x: ((g * x).sum(0), (g * x).mean()), build, device)


def test_infinities_and_nan_stay_in_their_rows_and_columns(device):
    def build():
        x = torch.randn(300, 40)
        x[:200, 0], x[1], x[2, :32], x[3, 5], x[290, 7] = -torch.inf, -torch.inf, -torch.inf, torch.nan, torch.inf
        return [x]

    def extrema(x):
        softmaxes = x.softmax(1), x.log_softmax(1), torch.ops.aten._safe_softmax(x, 1)
        return x.amax(0), x.amin(0), x.amax(1), x.amin(1), x.max(), x.sum(0), *softmaxes

    check_function(extrema, build, device)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_a_softmax_of_huge_products_is_finite(dtype, device, fused):
    """The largest must cancel exactly, whether or not it is rounded, and with a fused multiply-add."""
    x = (torch.randn(5, 33) * 1e12).to(device, dtype)
    found = fused(lambda x: (x * 0.3).softmax(-1), x)
    torch.testing.assert_close(found, (x * 0.3).softmax(-1))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_gradient_of_a_maximum_finds_it_again(dim, device, block):
    def peaks(a, b):
        h = a * b + a
        return h.float().amax(dim).sum() + (h.tanh() @ a.t()).sum() * 0, (a * b).t().amin(dim)

    a, b = leaf(40, 24, dtype=HALF).detach().to(device), leaf(40, 24, dtype=HALF).detach().to(device).requires_grad_()
    with block() as report:
        (gradient,) = torch.autograd.grad(compiled(peaks)(a, b)[0], b)
    assert_fused(report)
    torch.testing.assert_close(
        (gradient.float() / a).sum(dim), torch.ones(a.shape[1 - dim], device=device), rtol=0.02, atol=0
    )


def test_empty_and_0d_tensors(device):
    def mixed(empty, scalar, x):
        sums = empty.sum(1) + scalar, empty.mean(1), (empty * scalar).softmax(-1), scalar.sum(0) * scalar.amax()
        return *sums, torch.cat([empty, x * scalar], 1), F.rms_norm(empty, (4,)), scalar.softmax(0), x[:, 2:] + 1

    check_function(mixed, lambda: (leaf(3, 0, 4), leaf(), leaf(3, 2, 4)), device)


def test_a_cast_still_rounds(device, fused):
    def casts(x, h):
        return (x * 3).to(HALF).float(), (x * 3).half().float(), (x * 3).int() * 2, (h * h).float(), h * h > h.abs()

    x = torch.randn(1000, device=device)
    torch.testing.assert_close(fused(casts, x, x.to(HALF)), casts(x, x.to(HALF)), rtol=0, atol=0)


def test_the_gradient_sees_an_input_as_it_was_before_it_changed(device):
    def overwrites(x, state):
        before = x.t() + state.t()
        state.mul_(0.5).add_(x.detach())
        return before.tanh() * x.t(), state

    check_function(overwrites, lambda: (leaf(5, 8), torch.randn(5, 8)), device)


def test_a_0d_float64_on_the_cpu_changes_in_place():
    count = torch.zeros((), dtype=torch.float64)
    assert compiled(lambda count, x: (count.add_(1), count * x)[1])(count, torch.ones(1)) == count == 1


def test_outputs_that_overlap_themselves_take_any_gradient(device):
    check_function(lambda x: ((x * 2).unfold(1, 3, 1), x.tanh().expand(3, 4, 9)), lambda: [leaf(4, 9)], device)


LOOKUPS = {
    "index_select": "x.index_select(0, i)",
    "gather": "x.gather(0, i[:, None])",
    "embedding": "torch.nn.functional.embedding(i, x)",
    "index": "x[i]",
    "index_add": "x.index_add(0, i, x[:2])",
    "scatter_add": "x.scatter_add(0, i[:, None], x)",
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_on_the_cpu_is_pytorchs_error(name):
    function = eval(f"lambda x, i: {LOOKUPS[name]} * 2")
    ours, x = compiled(function), torch.randn(5, 4)
    for bad in (torch.tensor([1, 5]), torch.tensor([1, -6])):
        with pytest.raises((IndexError, RuntimeError)) as native:
            function(x, bad)
        with xpu_extension.use_open_triton(device="cpu"), pytest.raises(native.type) as raised:
            ours(x, bad)
        assert str(raised.value) == str(native.value)


@pytest.mark.gpu
def test_a_bad_index_on_a_gpu_is_an_assertion(device):
    def fails(device):
        import os

        import torch

        import xpu_extension

        ours = xpu_extension.compile(lambda x, i: x.index_select(0, i) * 2)
        x = torch.randn(5, 4, device=device)
        ours(x, torch.tensor([1, 4], device=device)).cpu()
        try:
            ours(x, torch.tensor([1, 5], device=device)).cpu()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)  # the device can no longer be shut down

    assert "assert" in run_in_fresh_process(fails, str(device)).lower()


def test_deterministic_mode_takes_no_atomics(device, block):
    def spread(x, index):
        return torch.zeros(3, 8, device=x.device).index_add(0, index, x * 2)

    ours, x, index = (
        xpu_extension.compile(spread),
        torch.randn(500, 8, device=device),
        torch.randint(3, (500,), device=device),
    )

    def takes_atomics():
        return any("add_to" in group.source for group in xpu_extension.explain(ours).graphs[-1].groups)

    with block():
        ours(x, index)
    assert takes_atomics()
    torch.use_deterministic_algorithms(True)
    try:
        with block() as report:
            found = ours(x, index)
        assert torch.equal(found, spread(x, index))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_fused(report)
    assert not takes_atomics()


def test_dropout(device, block):
    def twice(x):
        return F.dropout(x, 0.25), F.dropout(x.t(), 0.25).t()[1:]

    ours, x = compiled(twice), torch.ones(101, 203, device=device, requires_grad=True)
    torch.manual_seed(1)
    with block() as report:
        (first, second), (later, _) = ours(x), ours(x)
        (gradient,) = torch.autograd.grad(first.sum(), x)
    assert_fused(report)
    torch.manual_seed(1)
    with xpu_extension.use_open_triton(False):
        assert all(map(torch.equal, ours(x), (first, second)))
    assert torch.equal(gradient, first)
    torch.testing.assert_close(first.detach().unique().cpu(), torch.tensor([0, 4 / 3]))
    masks = [one.detach().flatten()[: second.numel()] != 0 for one in (first[1:], second, later[1:], second.t())]
    masks += [masks[0].roll(shift) for shift in (1, 2, 4, 8)]
    # The limits are five standard deviations.
    assert all(abs(mask.float().mean() - 0.75) < 0.016 for mask in masks)
    assert (torch.stack(masks).float().cpu().corrcoef() - torch.eye(len(masks))).abs().max() < 0.036


@pytest.mark.gpu
@pytest.mark.usefixtures("one_huge_test_at_a_time")
def test_offsets_past_32_bits(device, fused):
    def each_form(x, index):
        return x + 1, x.amax(1), x.amax(0), x.index_select(0, index) * 2, F.pad(x.flatten(), (3, 3))[-8:] * 2

    x = torch.zeros(2**21 + 3, 1024, dtype=torch.int8, device=device)
    x[-2:] = tail = torch.randint(1, 50, (2, 1024), dtype=torch.int8, device=device)
    added, rows, columns, picked, end = fused(each_form, x, torch.tensor([len(x) - 2, len(x) - 1], device=device))
    assert torch.equal(added[-2:], tail + 1)
    assert added[:-2].amin() == added[:-2].amax() == 1
    assert torch.equal(rows, F.pad(tail.amax(1), (len(x) - 2, 0)))
    assert torch.equal(columns, tail.amax(0))
    assert torch.equal(picked, tail * 2)
    assert torch.equal(end, F.pad(tail[-1, -5:], (0, 3)) * 2)
