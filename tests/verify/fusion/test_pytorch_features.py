"""A fused model under the rest of PyTorch gives what the original gives."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.verify.fusion.compare import assert_close, fused_ops, step, with_fused_copy
from tests.verify.fusion.modules import WIDTH, Layer, images, randomised, rows
from xpu_extension import compare, fuse, is_enabled, use_open_triton

MODELS = {"layer": (Layer, rows), "group norm": (lambda: randomised(nn.GroupNorm(8, WIDTH)), images)}


def gradients(model, x, y, **options):
    return torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], **options)


def twice_differentiated(model, x):
    first = gradients(model, x, model(x), create_graph=True)
    return gradients(model, x, first[0])


def compiled(model, x):
    torch.compiler.reset()
    y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    return y, *gradients(model, x, y)


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values()


def with_other_parameters(model, x):
    return [torch.func.functional_call(model, {name: one * 2 for name, one in model.named_parameters()}, x)]


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x.contiguous(), x.contiguous().cos())))


def in_inference_mode(model, x):
    with torch.inference_mode():
        return [model(x)]


def result_overwritten(model, x):
    return gradients(model, x, model(x).mul_(2))


USES = {
    "double backward": (twice_differentiated, True),
    "compile": (compiled, False),
    "export": (lambda model, x: [torch.export.export(model, (x,)).module()(x)], False),
    "strict export": (lambda model, x: [torch.export.export(model, (x,), strict=True).module()(x)], False),
    "vmap of grad": (per_sample_gradients, False),
    "functional_call": (with_other_parameters, True),
    "forward mode": (forward_mode, False),
    "inference mode": (in_inference_mode, True),
    "result overwritten": (result_overwritten, True),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", USES)
def test_use(name, model, device):
    (use, is_fused), (build, draw) = USES[name], MODELS[model]
    module, fused = with_fused_copy(build(), device)
    x = draw(device).requires_grad_()
    with fused_ops(device) as report:
        ours = use(fused, x)
    assert_close(ours, use(module, x))
    assert bool(report.hits) == is_fused


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["forward", "backward", "forward and backward"])
def test_checkpointing(inside, reentrant, device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device).requires_grad_()

    def during(phase):
        return fused_ops(device) if phase in inside else contextlib.nullcontext()

    with during("forward") as first:
        loss = checkpoint(fused, x, use_reentrant=reentrant).sin().sum()
    with during("backward") as second:
        loss.backward()
    assert_close([x.grad, *(one.grad for one in fused.parameters())], gradients(module, x, module(x)))
    assert all(report.hits["fused_norm"] == 1 for report in (first, second) if report is not None)


WATCHERS = {
    "flop counter": lambda layer: FlopCounterMode(display=False),
    "hook": lambda layer: layer.mlp.act.register_forward_hook(lambda *args: None),
    "global hook": lambda layer: nn.modules.module.register_module_forward_pre_hook(lambda *args: None),
    "block turned off": lambda layer: use_open_triton(False),
}


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_checkpoint_whose_passes_differ(watcher, phase, device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device).requires_grad_()

    def during(name):
        return WATCHERS[watcher](fused) if name == phase else contextlib.nullcontext()

    with fused_ops(device) as report:
        with during("forward"):
            y = checkpoint(lambda x: fused(checkpoint(fused, x, use_reentrant=False)), x, use_reentrant=False)
        for _ in range(2):
            fused.zero_grad()
            with during("backward"):
                y.sin().sum().backward(retain_graph=True, inputs=list(fused.parameters()))
    assert_close([one.grad for one in fused.parameters()], gradients(module, x, module(module(x)))[1:])
    assert bool(report.hits["fused_activation_backward"]) == (phase == "backward" and watcher != "block turned off")


@pytest.mark.parametrize("call", [nn.Module.__call__, functools.partial(checkpoint, use_reentrant=False)])
def test_compare_takes_the_original_forward_for_pytorchs(call, device):
    (module, fused), x, last_ops = with_fused_copy(Layer().norm, device), rows(device), {}

    def step():
        y = call(fused, x)  # in torch 2.11 a Python node has a name only while its result lives
        last_ops[is_enabled()] = y.grad_fn.name()

    compare(step, repeats=1, device=device.type)
    assert last_ops[False] == module(x).grad_fn.name()
    assert last_ops[True] == "FusedNormBackward" or "xpu_extension::" in last_ops[True]  # by launcher


def test_an_optimizer_made_before_fuse(device):
    def train(model, prepare):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        prepare(model)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.parameters()

    module, other, x = Layer().to(device), Layer().to(device), rows(device)
    other.load_state_dict(module.state_dict())
    with fused_ops(device) as report:
        assert_close(train(other, fuse), train(module, lambda model: None))
    assert report.hits["fused_norm_backward"] == 2


def test_frozen_parameters(device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device).requires_grad_()
    with fused_ops(device):
        ours = torch.autograd.grad(fused.requires_grad_(False)(x).sin().sum(), x)
    assert_close(ours, gradients(module, x, module(x))[:1])


def test_fusing_inside_a_block_under_autocast_and_no_grad(device):
    module, fused, x = Layer().to(device), Layer().to(device), rows(device)
    fused.load_state_dict(module.state_dict())
    with fused_ops(device), torch.autocast(device.type), torch.no_grad():
        assert len(fuse(fused)) == 2
    assert_close(step(fused, x), step(module, x))
