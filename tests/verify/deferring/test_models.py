"""Which layers `fuse` and `compile` defer, and what the libraries around a model make of that."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.verify.compiler.test_libraries import accelerate  # noqa: F401
from tests.verify.deferring.models import (
    CLASSES,
    DEFERRED,
    KERNEL,
    Model,
    compare,
    compiled,
    fused,
    next_token_loss,
    reasons,
    tokens_on,
)
from xpu_extension import compile, explain, fuse, unfuse, use_open_triton

each_way = pytest.mark.parametrize("change", [fused, compiled])


def loss_inside(model, tokens):
    loss, _ = model(tokens, tokens)
    loss.backward()
    return loss


def loss_outside(model, tokens):
    loss = next_token_loss(model(tokens), tokens)
    loss.backward()
    return loss


def is_deferred(report, times=1):
    return report.hits[DEFERRED] == times and not reasons(report)


@pytest.mark.parametrize("program", [loss_inside, loss_outside])
def test_compile_defers_by_default_where_that_pays(program, device, monkeypatch):
    monkeypatch.setattr("xpu_extension._deferring.layer._FEWEST_LOGITS", 1)
    report = compare(program, device, Model(tied=True), compile, serves=True)
    assert is_deferred(report) and report.hits[KERNEL] == 1


def test_compile_can_turn_it_off_and_on(device):
    model, tokens = Model().to(device), tokens_on(device)
    for choice in (False, True):
        logits = pickle.loads(pickle.dumps(compile(model, defer_logits=choice)))(tokens)
        assert (type(logits) is not torch.Tensor) == (type(model(tokens)) is not torch.Tensor) == choice
    model(tokens).argmax()
    assert explain(model).notes == ["Logits in Model.forward: deferred (2), forced by argmax (1)"]


def test_fuse_defers_only_when_asked(device):
    model, tokens = Model().to(device), tokens_on(device)
    assert fuse(model, defer_logits=True) == fuse(model, defer_logits=True) == [("head", DEFERRED)]
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(one(tokens)) is not torch.Tensor
    with use_open_triton(False):
        assert type(model(tokens)) is torch.Tensor
    for undo in (fuse, unfuse):
        undo(fused(model))
        assert type(model(tokens)) is torch.Tensor and "forward" not in vars(model.head)


@pytest.mark.parametrize("change", [fuse, compile])
def test_the_choice_must_be_a_bool(change):
    with pytest.raises(TypeError, match="defer_logits must be True"):
        change(Model(), defer_logits="False")


class Quantised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight + (self.weight.round() - self.weight).detach(), self.bias)


def test_fuse_finds_a_layer_by_what_it_is():
    def found(*layers):
        fusions = fuse(nn.Sequential(*layers), defer_logits=True)
        return [name for name, _ in fusions], [reason for _, reason in fusions.near_misses]

    assert found(nn.Embedding(19, 4), nn.Linear(4, 32), nn.Linear(4, 19), nn.Linear(4, 2)) == (["2"], [])
    assert found(nn.Linear(4, 8), nn.Linear(8, 99)) == (["1"], [])
    assert found(nn.Linear(4, 8), nn.Linear(8, 2)) == ([], ["it has no output layer to defer"])
    assert found(Quantised(4, 8)) == ([], ["its logits are not deferred, because it has a forward of its own"])


def with_adapter(model):
    peft = pytest.importorskip("tests.model_libraries") and pytest.importorskip("peft")
    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False), model)


def with_hooks(model):
    model.head.register_forward_pre_hook(lambda module, args: args[0] * 2)
    model.head.register_forward_hook(lambda module, args, logits: logits.clamp(max=0.5))
    return model


def quantised(model):
    model.head = Quantised(4, CLASSES)
    return model


@each_way
@pytest.mark.parametrize("alter", [with_adapter, with_hooks, quantised])
def test_a_head_that_is_no_bare_weight(alter, change, device):
    compare(loss_inside, device, alter(Model()), change)


class Written(Model):
    """Its forward is `body`."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.register_buffer("total", torch.zeros(()))

    def forward(self, tokens, labels):
        return self.body(self, self.embedding(tokens), labels)


def by_matmul(model, x, labels):
    logits = 3 * torch.tanh(x @ model.embedding.weight.T / 3)
    return next_token_loss(logits, labels), None


def with_keywords(model, x, labels):
    x = x + F.embedding(weight=model.embedding.weight, input=labels)
    return next_token_loss(F.linear(x, model.head.weight, bias=model.head.bias), labels), None


def with_an_auxiliary_loss(model, x, labels):
    loss = next_token_loss(logits := model.head(x), labels)
    loss += 0.1 * x.square().mean()
    return loss, {"logits": logits, "hidden": x}


def changing_what_the_layer_read(model, x, labels):
    labels = labels.clone()
    loss = next_token_loss(model.head(x), labels.clone())
    first = next_token_loss(model.head(x).detach(), labels)
    labels.zero_()
    model.total += first
    return loss + model.total * 2 + labels.sum(), None


def under_its_own_modes(model, x, labels):
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = model.head(x)
    with torch.no_grad():
        scale = next_token_loss(logits, labels)
    return next_token_loss(logits, labels) * scale, logits


def across_a_graph_break(model, x, labels):
    logits = model.head(x)
    torch._dynamo.graph_break()
    return next_token_loss(logits, labels), logits


BODIES = [
    by_matmul,
    with_keywords,
    with_an_auxiliary_loss,
    changing_what_the_layer_read,
    under_its_own_modes,
    across_a_graph_break,
]


@pytest.mark.parametrize("body", BODIES)
def test_compile_follows(body, device):
    tolerance = 2**-6 if body is under_its_own_modes else 1e-5
    report = compare(loss_inside, device, Written(body), compiled, tolerance)
    assert report.hits[DEFERRED] and not reasons(report)


def test_logits_that_the_graph_reads_stay_in_it(device):
    def body(model, x, labels):
        return next_token_loss(logits := model.head(x), labels) + logits.logsumexp(-1).mean(), None

    report = compare(loss_inside, device, Written(body), compiled)
    assert reasons(report) == {"used by logsumexp"} and not report.hits[DEFERRED]


def test_changing_lengths(device):
    def program(model, tokens):
        return [loss_inside(model, tokens.repeat(1, times)) for times in (1, 2, 3)]

    assert is_deferred(compare(program, device, change=compiled), 3)


def test_an_error_in_the_loss_leaves_the_modes_as_they_were():
    def body(model, x, labels):
        with torch.autocast("cpu"), torch.no_grad():
            return next_token_loss(model.head(x), labels)

    tokens = tokens_on("cpu")
    with pytest.raises(IndexError, match="Target 19 is out of bounds"):
        compiled(Written(body))(tokens, torch.full_like(tokens, CLASSES))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert torch.autocast_increment_nesting() == 1 + torch.autocast_decrement_nesting() == 1


def family_loss(model, tokens):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite", "gpt2", "bert", "t5", "bart"])
def test_a_family_of_models(family, device):
    model, _ = pytest.importorskip("tests.verify.compiler.tiny_models").tiny(family, device)
    assert is_deferred(compare(family_loss, device, model, tolerance=1e-4))


@pytest.mark.usefixtures("accelerate")
def test_trainer_forces_them_only_for_a_metric(device, tmp_path):
    transformers = pytest.importorskip("tests.model_libraries").transformers
    if device.type != "cpu" and torch.accelerator.device_count() > 1:
        pytest.skip("with several GPUs, Trainer runs replicas, which defer nothing")

    def program(model, tokens):
        examples = [{"input_ids": row, "labels": row} for row in tokens.cpu().repeat(2, 2)]
        settings = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "bf16": True}
        settings |= {"save_strategy": "no", "dataloader_pin_memory": False, "disable_tqdm": True, "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=device.type == "cpu", **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], trainer.predict(examples).predictions

    model, _ = pytest.importorskip("tests.verify.compiler.tiny_models").tiny("llama", device)
    report = compare(program, device, model, tolerance=2**-5)
    assert report.hits[DEFERRED] == 6
    assert sum(count for (name, _), count in report.fallbacks.items() if name == DEFERRED) == 1
