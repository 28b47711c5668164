"""A whole model under torch.func, checkpointing, autocast and PyTorch's global modes."""

import functools

import pytest
import torch
from torch import func
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.verify.accuracy import assert_accurate
from tests.verify.compare import assert_identical
from tests.verify.dispatch.test_modes import deterministic
from tests.verify.small_model import BACKWARD, EVERYTHING, FORWARD, assert_served, build, check_model, step

# Autograd differentiates a norm's backward pass through other ops, and torch.func always asks it to.
FUNC_BACKWARD = ("_softmax_backward_data", "_log_softmax_backward_data")


def loss_of_parameters(model):
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return lambda parameters, *batch: func.functional_call(model, parameters, batch), parameters


def functional_call(model, x, labels):
    loss, parameters = loss_of_parameters(model)
    halved = {name: (parameter / 2).requires_grad_() for name, parameter in parameters.items()}
    return torch.autograd.grad(loss(halved, x, labels), list(halved.values()))


def grad(model, x, labels):
    loss, parameters = loss_of_parameters(model)
    return func.grad_and_value(loss)(parameters, x, labels)


def vmap(model, x, labels):
    return func.vmap(model)(x[:, None], labels.view(len(x), -1))


def per_sample_gradients(model, x, labels):
    loss, parameters = loss_of_parameters(model)
    return func.vmap(func.grad(loss), (None, 0, 0))(parameters, x[:, None], labels.view(len(x), -1))


def jvp(model, x, labels):
    return func.jvp(lambda x: model(x, labels), (x.detach(),), (x.detach().flip(0),))


def jacrev(model, x, labels):
    return func.jacrev(lambda x: torch.stack([model(x, labels), model(x, labels.flip(0))]))(x)


TRANSFORMS = {
    functional_call: EVERYTHING,
    grad: FORWARD + FUNC_BACKWARD,
    vmap: FORWARD,
    per_sample_gradients: FORWARD + FUNC_BACKWARD,
    jvp: FORWARD,
    jacrev: FORWARD + FUNC_BACKWARD,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(transform, device):
    check_model(transform, TRANSFORMS[transform], device)


def keep_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, keep_products),
    },
}


def checkpointed(kind, device):
    model, x, labels = build(device)
    model.forward = functools.partial(checkpoint, model.forward, **CHECKPOINTS[kind])
    return model, x, labels


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(kind, block, device):
    args = checkpointed(kind, device)
    with block(strict=True) as report:
        ours = step(*args)
    assert_served(report, FORWARD + BACKWARD)
    assert report.hits["native_layer_norm"] == report.hits["gelu"] == 2
    torch.testing.assert_close(ours, step(*build(device)))


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_checkpointing_across_the_edge_of_a_block(inside, kind, block, device):
    model, x, labels = checkpointed(kind, device)
    # On the CPU, RMS norm saves other tensors while the overrides are installed, so there they stay for both passes.
    with block(device.type == "cpu"):
        with block(inside == "forward", strict=True) as forward_report:
            loss = model(x, labels)
        with block(inside == "backward", strict=True) as backward_report:
            loss.backward()
    assert (forward_report.hits + backward_report.hits)["gelu"] == 1
    torch.testing.assert_close((loss, x.grad), step(*build(device))[:2])


def test_inference_mode(device):
    check_model(torch.inference_mode()(lambda model, *batch: model(*batch)), (*FORWARD, "cross_entropy"), device)


def test_deterministic_mode(block, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with deterministic():
        check_model(step, EVERYTHING, device)
        with block(strict=True):
            first, second = (step(*build(device)) for _ in range(2))
    assert_identical(first, second)


def train_scaled(model, x, labels, scaler):
    """The scale after each of three steps, and how far the weights have moved by then."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start, scales, moves = parameters_to_vector(model.parameters()).detach(), [], []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.float16):
            loss = model(x, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        moves.append(parameters_to_vector(model.parameters()).detach() - start)
    return scales, moves


def test_autocast_with_a_scaler_skips_the_step_that_overflows(block, device):
    def train():
        return train_scaled(*build(device), torch.amp.GradScaler(device.type, 2.0**40, 2.0, 2.0**-30, 2))

    with block(strict=True) as report:
        scales, moves = train()
    native_scales, native_moves = train()
    model, x, labels = build(device)
    _, exact_moves = train_scaled(model.double(), x.double(), labels, torch.amp.GradScaler(device.type, enabled=False))
    assert_served(report, (*FORWARD, *BACKWARD, "cross_entropy", "cross_entropy_backward"))
    assert scales == native_scales == [2.0**10, 2.0**10, 2.0**11]
    assert not moves[0].any()
    assert_accurate(moves[1:], native_moves[1:], exact_moves[:2])
