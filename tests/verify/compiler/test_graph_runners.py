"""Each launcher's way of running a graph's plan."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from tests.verify.compiler.against_eager import (
    GRAPH,
    Gated,
    assert_close,
    check,
    fusing,
    rows,
    step,
    with_compiled_copy,
)
from xpu_extension import compile

pytestmark = pytest.mark.usefixtures("each_launcher")

watched, alive = [], []


@torch.library.custom_op("graph_runner_test::doubled", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def doubled(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int, torch.Tensor, torch.Tensor]:
    """Like attention on a GPU, whose random state may be absent, or unlike its fake."""
    return 2 * x, None, x.shape[0], torch.tensor([3, 4]), torch.tensor(5, device=x.device)


@torch.library.custom_op("graph_runner_test::doubled_backward", mutates_args=())
def doubled_backward(
    grad: torch.Tensor, absent: torch.Tensor | None, length: int, seed: torch.Tensor, offset: torch.Tensor
) -> torch.Tensor:
    assert (absent, length, seed.tolist(), seed.device.type, offset.item()) == (None, len(grad), [3, 4], "cpu", 5)
    return 2 * grad


def save_state(ctx, inputs, output):
    _, absent, ctx.length, seed, offset = output
    ctx.save_for_backward(absent, seed, offset)


def fake_state(x):
    return x.new_empty((), dtype=torch.int64)


doubled.register_fake(lambda x: (torch.empty_like(x), None, x.shape[0], fake_state(x), fake_state(x)))
doubled_backward.register_fake(lambda grad, *state: torch.empty_like(grad))
doubled.register_autograd(
    lambda ctx, grad, *_: doubled_backward(grad, ctx.saved_tensors[0], ctx.length, *ctx.saved_tensors[1:]),
    setup_context=save_state,
)


@torch.library.custom_op("graph_runner_test::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    alive.append([not one.expired() for one in watched])
    return x.clone()


look.register_fake(torch.empty_like)
look.register_autograd(lambda ctx, grad: look(grad))


def test_results_that_are_passed_on_as_they_come(device):
    functions = with_compiled_copy(lambda x: doubled(x.sin())[0].sin(), device)
    for length in (4, 6):
        check(*functions, device, rows(device, length, 8))


@pytest.mark.parametrize("turn", [lambda z, y: z * 1j, lambda z, y: z / (2 - 1j), lambda z, y: z * torch.polar(y, y)])
def test_complex_ops_between_groups(turn, device):
    def turned(x, y):
        return torch.view_as_real(turn(torch.view_as_complex(x * 2), y.exp())).tanh()

    given = rows(device, 4, 2), rows(device, 4)
    with fusing(device, strict=False):
        ours = step(compile(turned), *given)
    assert_close(ours, step(turned, *given))


def test_attention(device):
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True).sin()

    check(*with_compiled_copy(attend, device), device, rows(device, 2, 2, 5, 8), tolerance=1e-4)


def test_a_saved_tensor_is_freed_at_its_last_use(device):
    def watch(tensor):
        watched.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    watched.clear()
    function = compile(lambda x: (look(x) @ torch.ones_like(x)).sin())
    with fusing(device):
        with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
            y = function(rows(device, 8, 8))
        assert not any(one.expired() for one in watched)
        y.sum().backward()
    assert watched and alive[-1] == [False] * len(watched)


def test_an_ops_error_keeps_its_type_and_message(device, block):
    function, x = (
        compile(lambda x: torch.linalg.cholesky_ex(x.sin(), check_errors=True)[0]),
        -torch.ones(2, 2, device=device),
    )
    with pytest.raises(torch.linalg.LinAlgError) as eager:
        function.__wrapped__(x)
    with block(), pytest.raises(torch.linalg.LinAlgError) as ours:
        function(x)
    assert str(ours.value) == str(eager.value)


@torch.library.custom_op("graph_runner_test::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    watched.append(StorageWeakRef(x.untyped_storage()))
    return x.new_empty(appetite[0])[: len(x)].copy_(x)


appetite = [8]
hungry.register_fake(torch.empty_like)


def test_running_out_of_memory_in_the_middle_leaks_nothing(device, block):
    function, x = compile(lambda x: hungry(x.sin()).cos() + x), torch.ones(8, device=device)
    with block(strict=True) as report:
        expected, appetite[0] = function(x), 2**48
        watched.clear()
        with pytest.raises(RuntimeError, match=r"out of memory|allocate memory"):
            function(x)
        appetite[0] = 8
        gc.collect()
        assert watched and all(one.expired() for one in watched)
        assert torch.equal(function(x), expected)
    assert report.hits[GRAPH] == 2 and not report.fallbacks


@pytest.mark.gpu
def test_ten_thousand_steps_do_not_grow(device):
    def steps(count):
        for _ in range(count):
            model(x).sum().backward()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return torch.cuda.memory_allocated(), len(gc.get_objects()), resident

    model, x = compile(Gated().to(device)), rows(device)
    with fusing(device):
        before, after = steps(100), steps(10_000)
    assert after[0] == before[0] and after[1] - before[1] < 1000 and after[2] - before[2] < 4 * 2**20
