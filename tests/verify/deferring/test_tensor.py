"""Deferred logits behave as the real ones, whatever is done with them and whenever."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.verify.compare import error_of
from tests.verify.deferring.models import CLASSES, DEFERRED, KERNEL, Model, compare, fused, reasons, tokens_on


def flat_loss(logits, tokens, **options):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), **options)


def offsets(logits):
    return torch.linspace(-1, 1, CLASSES, device=logits.device).view(1, -1)


LOSSES = {
    "view": lambda z, t: F.cross_entropy(z.view(-1, z.size(-1)), t.view(-1)),
    "shifted": lambda z, t: nn.CrossEntropyLoss()(z[..., :-1, :].contiguous().view(-1, CLASSES), t[:, 1:].flatten()),
    "classes second": lambda z, t: F.cross_entropy(z.transpose(1, 2), t, reduction="none"),
    "time first": lambda z, t: flat_loss(z.permute(1, 0, 2).clone() * 2, t.T),
    "last position": lambda z, t: F.cross_entropy(z[:, -1], t[:, -1], label_smoothing=0.1),
    "one row": lambda z, t: F.cross_entropy(z[1, 2], t[1, 2]),
    "every other": lambda z, t: flat_loss((z[:, 1::2] / 3)[1:], t[1:, 1::2]),
    "softcap": lambda z, t: flat_loss(torch.tanh(z / 2.0) * 2.0, t),
    "scaled softcap": lambda z, t: flat_loss(-3 * (0.7 * z.to(torch.float32)).tanh() / 2, t),
    "constant bias": lambda z, t: flat_loss((z + offsets(z)) * 2, t),
    "items in batch": lambda z, t: flat_loss(z, t, reduction="sum", ignore_index=int(t[0, 0])) / 11,
    "class weights": lambda z, t: flat_loss(z, t, weight=offsets(z)[0] + 2),
    "two losses": lambda z, t: flat_loss(z, t) + flat_loss(z / 2, t.flip(1)),
}


def training(loss_of):
    def program(model, tokens):
        loss = loss_of(model(tokens), tokens)
        (loss.flatten() * torch.arange(loss.numel(), device=loss.device).cos()).sum().backward()
        return loss

    return program


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_takes_them_unevaluated(loss, device):
    report = compare(training(loss), device, Model(tied=True), serves=True)
    assert report.hits[DEFERRED] == 1 and report.hits[KERNEL] and not reasons(report)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def masked(z, t):
    flat, earlier = z.view(-1, CLASSES), z * 2
    z[..., 3] = -5.0
    return F.cross_entropy(flat, t.flatten()) + flat_loss(earlier, t)


def changed_through_a_view(z, t):
    z[:, 1:].mul_(3)
    return flat_loss(z, t)


def hooked(z, t):
    z.register_hook(lambda grad: 2 * grad)
    return flat_loss(z, t)


def hooked_after_the_loss(z, t):
    loss = flat_loss(z / 2, t)
    z.register_hook(lambda grad: 2 * grad)
    return loss


def checkpointed_and_then_read(z, t):
    return checkpoint(flat_loss, z, t, use_reentrant=False) + z.max()


FORCING = {
    "log_softmax": (lambda z, t: z.log_softmax(-1).gather(-1, t[..., None]), "_log_softmax"),
    "beside a loss": (lambda z, t: flat_loss(z, t) + z.square().mean(), "pow"),
    "some classes": (lambda z, t: flat_loss(z[..., :-1], t % 5), "slice"),
    "a second tanh": (lambda z, t: flat_loss(z.tanh().tanh(), t), "tanh"),
    "a narrower dtype": (lambda z, t: flat_loss(z.half().float(), t), "_to_copy"),
    "a scale of zero": (lambda z, t: flat_loss(z * 0, t), "mul"),
    "a learned bias": (lambda z, t: flat_loss(z + offsets(z).requires_grad_(), t), "add"),
    "a copy by columns": (lambda z, t: F.cross_entropy(z.transpose(1, 2).contiguous(), t), "clone"),
    "over another dimension": (
        lambda z, t: F.cross_entropy(z, t[:, :1].expand(-1, CLASSES) % 4),
        "an unusual cross_entropy",
    ),
    "probabilities": (lambda z, t: F.cross_entropy(z[0], F.one_hot(t[0], CLASSES).float()), "an unusual cross_entropy"),
    "masked in place": (masked, "select"),
    "changed through a view": (changed_through_a_view, "mul_"),
    "reshaped in place": (lambda z, t: F.cross_entropy(z.transpose_(1, 2), t), "transpose_"),
    "a custom gradient": (lambda z, t: flat_loss(Reversed.apply(z), t), "a custom gradient"),
    "a checkpointed loss": (checkpointed_and_then_read, "a checkpoint"),
    "a hook": (hooked, "a request for their gradient"),
    "a hook after the loss": (hooked_after_the_loss, "a request for their gradient"),
}


@pytest.mark.parametrize(("use", "reason"), FORCING.values(), ids=FORCING)
def test_anything_else_gets_the_real_tensor_with_its_gradient(use, reason, device):
    assert reasons(compare(training(use), device)) == {f"forced by {reason}"}


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "a metric": lambda z: z[:, :-1].argmax(-1),
    "a cast": lambda z: z.detach().double().cpu().numpy(),
    "numpy": lambda z: z.detach().cpu().numpy(),
    "tolist": lambda z: z.tolist(),
    "format": lambda z: [float(f"{z[0, 0, 0]:.2f}"), repr(z).startswith("tensor([[[")],
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "save": saved,
    "deepcopy": lambda z: copy.deepcopy([z.detach(), z.detach()[1]]),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "a pointer": lambda z: z[1].data_ptr() - z.data_ptr(),
    "in a list": lambda z: torch.cat([z.data, z]),
    "as another's data": lambda z: setattr(other := torch.empty(0, device=z.device), "data", z) or other,
    "given other data": lambda z: setattr(z, "data", torch.ones(z.shape, device=z.device)) or z,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_they_can_be_read_after_the_optimizers_step(read, device):
    def program(model, tokens):
        loss, logits = model(tokens, tokens)
        loss.backward()
        torch.optim.SGD(model.parameters(), 10).step()
        model.head.weight.untyped_storage().resize_(0)
        return read(logits)

    assert len(reasons(compare(program, device))) == 1


def test_their_description_is_eagers_and_forces_nothing(device):
    def program(model, tokens):
        z = model(tokens)
        views = z, z[1:, 1:].transpose(0, 2), z.detach(), z[:, 1:] * 2
        kinds = [(one.dtype, one.device.type, one.layout) for one in views]
        assert set(kinds) == {(torch.float32, device.type, torch.strided)} and torch.is_tensor(z)
        return [
            (one.shape, one.stride(), one.storage_offset(), one.requires_grad, one.is_leaf, len(one)) for one in views
        ]

    assert not reasons(compare(program, device))


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def named_as_an_input(loss, logits):
    loss.backward(inputs=[logits])
    return logits.grad


def penalised(loss, logits):
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    gradient.square().sum().backward()
    return gradient


@pytest.mark.parametrize("ask", [retained, named_as_an_input, penalised])
def test_their_own_gradient_can_be_asked_for_after_the_loss(ask, device):
    compare(lambda model, tokens: ask(*model(tokens, tokens)), device)


def test_backward_passes_through_the_loss_and_then_through_the_logits(device):
    def program(model, tokens):
        loss, logits = model(tokens, tokens)
        loss.backward(retain_graph=True)
        (penalty,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        penalty.square().sum().backward(retain_graph=True)
        with torch.inference_mode():
            best = logits[:, 1:].max()
        logits.sin().sum().backward()
        return best

    compare(program, device)


def test_detached_logits_give_no_gradient(device):
    def program(model, tokens):
        logits = model(tokens)
        leaf = logits.detach().requires_grad_()
        flat_loss(leaf, tokens).backward()
        return flat_loss(logits.detach(), tokens).requires_grad, leaf.grad

    compare(program, device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode, device):
    def program(model, tokens):
        with mode():
            loss, logits = model(tokens, tokens)
        return loss, logits[:, 1:].sum(-1), model(tokens[:1, :1]).detach()

    report = compare(program, device, serves=True)
    assert report.hits[KERNEL] == 1 and "forced by sum" in reasons(report)


def test_a_single_token_without_a_gradient_is_not_deferred(device):
    report = compare(torch.no_grad()(lambda model, tokens: model(tokens[:, :1])), device)
    assert reasons(report) == {"too small to gain"} and not report.hits[DEFERRED]


def test_autocast(device):
    def program(model, tokens):
        with torch.autocast(device.type, torch.bfloat16):
            loss, logits = model(tokens, tokens)
        loss.backward()
        return loss, logits.clone()

    assert compare(program, device, tolerance=2**-7).hits[DEFERRED]


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant, device):
    def program(model, tokens):
        logits = checkpoint(model.head, model.embedding(tokens), use_reentrant=reentrant)
        flat_loss(logits, tokens).backward()

    assert reasons(compare(program, device)) == {"forced by a custom gradient" if reentrant else "inside a checkpoint"}


def test_with_saved_tensors_offloaded(device):
    def program(model, tokens):
        with torch.autograd.graph.save_on_cpu():
            loss, _ = model(tokens, tokens)
        loss.backward()

    assert not reasons(compare(program, device))


def test_under_torch_compile(device):
    loss = torch.compile(lambda z, t: flat_loss(z.float(), t) + z.mean(), backend="aot_eager")
    assert compare(training(loss), device).hits[DEFERRED]


def test_a_kept_loss_keeps_no_copy_of_the_weight(device):
    model, tokens = fused(Model().to(device)), tokens_on(device)
    gc.disable()
    try:
        loss, logits = model(tokens, tokens)
        storage = weakref.ref(logits._source.factors.matrix.untyped_storage())
        loss.backward()
        del logits
        assert storage() is None
    finally:
        gc.enable()


def test_what_goes_round_the_dispatcher_gets_an_error_until_they_are_forced(device):
    logits = fused(Model().to(device))(tokens_on(device)).detach()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(logits)
    logits.data_ptr()
    assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)), logits)


def test_errors_are_eagers(device):
    model, tokens = Model().to(device), tokens_on(device)
    calls = [
        lambda model: flat_loss(model(tokens), tokens[:1]),
        lambda model: model(tokens).view(-1, CLASSES + 1),
        lambda model: model(tokens)[2],
        lambda model: model.head(tokens[:, :3].float()),
    ]
    expected = [error_of(call, [model]) for call in calls]
    assert all(expected) and [error_of(call, [fused(model)]) for call in calls] == expected


@pytest.mark.gpu
def test_logits_follow_each_replay_of_a_cuda_graph(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA graphs")
    model, tokens = Model().to(device), tokens_on(device)
    ours, graph, stream = fused(copy.deepcopy(model)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        ours(tokens, tokens)
    with torch.cuda.graph(graph, stream=stream):
        results = ours(tokens, tokens)
    for _ in range(2):
        tokens.random_(CLASSES)
        graph.replay()
        torch.testing.assert_close(results, model(tokens, tokens))
