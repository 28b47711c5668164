"""What a compiled program may do, and what may be done to it afterwards."""

import logging
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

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
from xpu_extension import StrictError, compile, explain
from xpu_extension._base import errors
from xpu_extension._compat import torch_compiler


@torch.library.custom_op("program_test::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("program_test::eager_only", mutates_args=())
def eager_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


eager_only.register_fake(lambda x: x.view(3, 5, 7))


@torch.library.custom_op("program_test::eager_backward", mutates_args=())
def eager_backward(x: torch.Tensor) -> torch.Tensor:
    return x + 1


eager_backward.register_fake(torch.empty_like)
eager_backward.register_autograd(lambda ctx, grad: grad if grad.sum().item() else grad * 0)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def in_place(x, state):
    state[1:].mul_(2)
    return (x + state).relu_()


def custom_op(x, state):
    accumulate(state, x.detach().sin())
    return StraightThrough.apply(x * state)


def graph_break(x, state):
    x = x.sin()
    return x * state if x.sum() > -100 else x


PROGRAMS = {
    "in place": in_place,
    "custom op and function": custom_op,
    "graph break": graph_break,
    "mask": lambda x, state: x.sin()[state > 0].sin(),
    "item": lambda x, state: x.sin() * state.argmax().item() + state.max().item(),
    "cond": lambda x, state: torch.cond(state.sum() > 0, torch.sin, torch.cos, (x.sin(),)),
    "constants": lambda x, state: (x * torch.tensor([1.0, 2.0] * 4, device=x.device), 3, None, x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    functions = with_compiled_copy(PROGRAMS[name], device)
    for sign in (1, -1):
        check(*functions, device, rows(device), (torch.rand(4, 8, device=device) - 0.2) * sign)
    assert name != "graph break" or "Graph break in graph_break" in str(explain(functions[1]))


@pytest.mark.parametrize("name", ["mask", "item"])
def test_sizes_and_numbers_from_data_in_one_graph(name, device):
    compiled = torch.compile(PROGRAMS[name], backend="open_triton", fullgraph=True)
    for least in (0.5, 0.2, 1):
        check(PROGRAMS[name], compiled, device, rows(device), torch.rand(4, 8, device=device) - least)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode, device):
    eager, model = with_compiled_copy(Gated(), device)
    with mode():
        check(eager, model, device, rows(device).detach())
    assert [graph.role for graph in explain(model).graphs] == ["inference"]


def test_autocast(device):
    eager, model = with_compiled_copy(Gated(), device)
    with torch.autocast(device.type, torch.bfloat16):
        check(eager, model, device, rows(device), tolerance=2**-5)
    check(eager, model, device, rows(device))


@pytest.mark.parametrize("starts", [(None, 2, None, 4), (2, None, 1)], ids=["apart first", "overlapping first"])
def test_changed_inputs_that_overlap(starts, device, block):
    def update(a, b):
        a.mul_(2)
        return a + b

    def run(function, start):
        memory = torch.arange(8.0, device=device)
        return function(memory[:4], memory[:4] + 1 if start is None else memory[start : start + 4]), memory

    compiled = compile(update)
    for start in starts:
        with block(strict=True) as report:
            ours = run(compiled, start)
        assert_close(ours, run(update, start))
        assert start not in (1, 2) or report.fallbacks[GRAPH, "a changed input overlaps another"]
        assert starts[0] or start in (1, 2) or report.hits[GRAPH]


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1 : len(x) - 1], lambda x: x.as_strided((2,), (2,), x.storage_offset() + 1) * 2],
    ids=["returned", "as_strided"],
)
def test_a_view_of_a_changed_slice(view, device, block):
    def run(function, start, length):
        memory = torch.arange(start + length, dtype=torch.float32, device=device)
        return function(memory[start:].detach()), memory

    def update(x):
        return view(x.copy_(x * 2))

    compiled = compile(update)
    for start, length in (0, 6), (0, 7), (3, 8), (2, 5):
        with block(strict=True) as report:
            ours = run(compiled, start, length)
        assert_close(ours, run(update, start, length))
        assert start or report.hits[GRAPH]


def test_only_the_results_that_alias_in_eager_do(device):
    def results(x):
        return x.clone(), x * 1, x.sum(0), x.sum(0), x.t()

    def changed(function):
        x = torch.ones(4, 8, device=device)
        return x, [y.add_(index + 1) for index, y in enumerate(function(x))]

    with fusing(device):
        ours = changed(compile(results))
    assert_close(ours, changed(results))


def test_changing_lengths(device):
    eager, function = with_compiled_copy(lambda x: (x.tanh() / x.shape[1]).sum(1), device)
    for length in (5, 1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33):
        check(eager, function, device, rows(device, 2 + (length > 8), length, 8))
    assert len(explain(function).graphs) <= 2 * 4


def dropped(x):
    return F.dropout(x.exp())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_checkpoint_sees_the_mask_of_forward(where, reentrant, device):
    inner = compile(dropped) if where == "around" else dropped

    def function(x):
        return checkpoint(inner, x, use_reentrant=reentrant)

    function, masks = compile(function) if where == "inside" else function, []
    for seed in (1, None, 1):
        x = torch.ones(16, 8, device=device, requires_grad=True)
        if seed:
            torch.manual_seed(seed)
        with fusing(device):
            (y := function(x)).sum().backward()
        assert_close(x.grad, y)
        masks.append(y != 0)
    assert masks[0].equal(masks[2]) and not masks[0].equal(masks[1])


CHANGES = {
    "a hook": lambda model: model[0].up.register_forward_hook(lambda module, args, y: -y),
    "a hook on the model": lambda model: model.register_forward_pre_hook(lambda module, args: -args[0]),
    "tied weights": lambda model: setattr(model[0].down, "weight", model[0].up.weight),
    "a new parameter": lambda model: setattr(model[0].up, "weight", nn.Parameter(model[0].up.weight.detach() * 2)),
    "a frozen parameter": lambda model: model[0].up.requires_grad_(False),
    "one submodule in eval": lambda model: model[1].eval(),
}


def test_the_model_changes_later(device):
    models = with_compiled_copy(nn.Sequential(Gated(), nn.Dropout(1.0)), device)
    check(*models, device, rows(device))
    for name in reversed(CHANGES):
        for model in models:
            CHANGES[name](model)
        check(*models, device, rows(device))


class Picky(Gated):
    def forward(self, x, wrong=False):
        if wrong:
            raise KeyError("the user's")
        return super().forward(x)


@pytest.mark.parametrize(("width", "wrong"), [(7, False), (8, True)], ids=["an op's", "raised"])
def test_the_users_errors_arrive_as_in_eager(width, wrong, device, block, capfd):
    eager, model = with_compiled_copy(Picky(), device)
    with pytest.raises((RuntimeError, KeyError)) as expected:
        eager(rows(device, 4, width), wrong)
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(logging.Logger, "callHandlers") as log,
        block(strict=True),
        pytest.raises(expected.type) as ours,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        model(rows(device, 4, width), wrong)
    assert (ours.type, str(ours.value), ours.value.__context__) == (expected.type, str(expected.value), None)
    assert [call.args[0].getMessage() for call in log.call_args_list if call.args[0].levelno >= logging.WARNING] == []
    assert not [one for one in caught if one.category is RuntimeWarning] and not capfd.readouterr().err
    assert check(eager, model, device, rows(device)).hits[GRAPH] == 2


@pytest.mark.parametrize("op", [eager_only, eager_backward], ids=["forward", "backward"])
def test_a_frame_that_cannot_be_captured(op, device, block, monkeypatch):
    def awkward(x):
        return op(x).sin()

    monkeypatch.setattr(errors, "_warned", {})
    function, x = compile(awkward), rows(device).requires_grad_(op is eager_backward)
    with block() as report, pytest.warns(RuntimeWarning, match="awkward could not be captured") as caught:
        assert_close([step(function, x), step(function, x)], [step(awkward, x)] * 2)
    assert [one.category for one in caught].count(RuntimeWarning) == 1
    assert report.fallbacks[GRAPH, "could not be captured"] == 2
    assert "awkward runs as it is" in str(explain(function))
    with block(strict=True), pytest.raises(StrictError, match="could not be captured"):
        function(x)


def test_past_the_limit_on_graphs_and_for_the_users_own_compile(device, block, monkeypatch):
    def named(x, name):
        return x.sin() * len(name)

    monkeypatch.setattr(errors, "_warned", {})
    monkeypatch.setitem(torch_compiler._SETTINGS, "recompile_limit", 1)
    configs = torch._dynamo.config, torch._functorch.config
    settings = [config.get_config_copy() for config in configs]
    function, x, graphs = compile(named), rows(device), []
    with block() as report, pytest.warns(RuntimeWarning, match="more than 1 graphs"):
        for name in ("a", "bb", "a"):
            assert_close(function(x, name), named(x, name))
    assert report.hits[GRAPH] == 2
    torch.compile(named, backend=lambda module, inputs: graphs.append(module) or module)(x, "ccc")
    assert graphs and [config.get_config_copy() for config in configs] == settings


def flops(model, x):
    with FlopCounterMode(display=False) as mode:
        model(x)
    return mode.get_total_flops()


@pytest.mark.parametrize(
    "use",
    [
        flops,
        lambda model, x: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
        lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model))(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
    ],
    ids=["a mode", "torch.func", "fx", "export", "torch.compile"],
)
def test_tracers_and_transforms_see_the_original(use, device):
    eager, model = with_compiled_copy(Gated(), device)
    x = rows(device)
    assert_close(use(model, x), use(eager, x))
    check(eager, model, device, x)


def test_a_second_backward(device):
    eager, model = with_compiled_copy(Gated(), device)
    x = rows(device)
    with fusing(device):
        loss = model(x).sum()
        gradients = [torch.autograd.grad(loss, x, retain_graph=keep) for keep in (True, False)]
    assert_close(gradients, [torch.autograd.grad(eager(x).sum(), x)] * 2)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(loss, x)


def test_a_double_backward_says_what_to_do(device):
    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model.up.weight)

    eager, model = with_compiled_copy(Gated(), device)
    x = rows(device)
    with pytest.raises(RuntimeError, match=r'set_stance\("force_eager"\)'):
        penalty(model)
    with torch.compiler.set_stance("force_eager"):
        assert_close(penalty(model), penalty(eager))
    check(eager, model, device, x)


def test_a_strided_1x1_convolution_of_few_channels(device):
    """In channels_last, PyTorch's backward pass on the CPU writes out of bounds."""
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 1, stride=2, bias=False), torch.nn.Tanh())
    eager, model = with_compiled_copy(model, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):
            check(eager, model, device, torch.randn(2, 3, 32, 32, device=device), tolerance=1e-4)


@torch.library.custom_op("program_test::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


by_columns.register_fake(torch.empty_like)


@pytest.mark.parametrize("planned", [True, False])
def test_a_result_that_lies_otherwise_than_its_fake(planned, device, block):
    """Some of PyTorch's own ops do, and the graph's views follow the fake."""

    def flattened(x):
        return by_columns(x).reshape(-1).sin()

    x = rows(device).detach()
    with block(planned):
        ours = compile(flattened)(x)
    assert_close(ours, flattened(x))


def test_a_half_precision_batch_norm_by_its_newer_op(device):
    """Left whole, it gives running statistics of another dtype than its fake's."""

    def normed(x, *state):
        return torch.ops.aten._batch_norm_with_update(x * 2, *state, 0.1, 1e-5)[0]

    given = [one.to(torch.bfloat16) for one in (rows(device), rows(device, 8), rows(device, 8))]
    given += [torch.ones(8, dtype=torch.bfloat16, device=device) for _ in range(2)]
    check(normed, compile(normed), device, *given, tolerance=3e-2)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_of_embeddings_in_half_precision(mode, device):
    def pooled(table, words, starts):
        return F.embedding_bag(words, table * 2, starts, mode=mode) * 2

    # PyTorch has no backward pass for the maximum in bfloat16 on CUDA.
    dtype = torch.float16 if (mode, device.type) == ("max", "cuda") else torch.bfloat16
    given = rows(device).to(dtype), *[torch.tensor(one, device=device) for one in ([0, 0, 2, 3], [0, 1])]
    check(pooled, compile(pooled), device, *given, tolerance=1e-2)


@pytest.mark.filterwarnings("ignore:Error detected in IndexFillBackward")
def test_a_backward_pass_whose_sizes_follow_the_data_runs_as_it_is(device):
    def filled(x, index, value):
        return (x * 2).index_fill(0, index, value)

    given = rows(device), torch.tensor([0, 0, 2], device=device), rows(device)[0, 0]
    with pytest.warns(RuntimeWarning, match="could not be captured"):
        ours = step(compile(filled), *given)
    assert_close(ours, step(filled, *given))


def test_the_first_call_of_an_op_that_conjugates_inside(device):
    def inverted(x):
        return torch.view_as_real(torch.linalg.pinv(torch.view_as_complex(x * 2))).tanh()

    x = (torch.eye(3)[..., None] + torch.rand(3, 3, 2) / 4).to(device).requires_grad_()
    with fusing(device, strict=False):
        ours = step(compile(inverted), x)
    assert_close(ours, step(inverted, x))


def test_item_breaks_the_graph_quietly(device, monkeypatch):
    def scaled(x):
        return (x * 2).tanh() * (x + 1).sum().item()

    torch._dynamo.variables.TensorVariable._warn_capture_scalar_outputs.cache_clear()
    monkeypatch.setattr(logging.getLogger("torch._dynamo.variables.tensor"), "warning", logged := mock.Mock())
    check(scaled, compiled := compile(scaled), device, rows(device))
    assert "item" in str(explain(compiled)) and not logged.called
