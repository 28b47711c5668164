"""A short training run inside a block follows the same run outside one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from xpu_extension import use_open_triton

VOCABULARY, WIDTH, STEPS = 32, 64, 8


def train(device, enabled):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), layer, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9, foreach=False)
    tokens = torch.randint(VOCABULARY, (4, 16), device=device)
    losses = []
    with use_open_triton(enabled, device=device.type, strict=True) as report:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, model.state_dict(), report


def test_training_tracks_native(device):
    losses, weights, report = train(device, enabled=True)
    native_losses, native_weights, _ = train(device, enabled=False)
    assert report.hits["native_layer_norm"] == report.hits["native_layer_norm_backward"] == 3 * STEPS
    assert {"add.Tensor", "add_.Tensor", "sum.dim_IntList"} <= set(report.hits)
    assert set(report.fallbacks) <= {("copy_", "tensors on different devices")}
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, native_losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights, native_weights, rtol=1e-4, atol=1e-5)


def gpt2(libraries, device):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = libraries.transformers.GPT2Config(
        vocab_size=WIDTH, n_embd=WIDTH, n_inner=WIDTH, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **no_dropout
    )
    return language_task(libraries.transformers.GPT2LMHeadModel(config), device)


def llama(libraries, device):
    config = libraries.transformers.LlamaConfig(
        vocab_size=WIDTH, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=2, num_attention_heads=2
    )
    return language_task(libraries.transformers.LlamaForCausalLM(config), device)


def language_task(model, device):
    tokens = torch.randint(WIDTH, (4, 16)).to(device)
    return model.to(device), lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def convnext(libraries, device):
    # The default layer scale of 1e-6 would hide the blocks from the loss.
    model = libraries.timm.create_model(
        "convnext_tiny", depths=(1, 1, 1, 1), dims=(WIDTH,) * 4, num_classes=WIDTH, ls_init_value=0.5
    )
    images, labels = torch.randn(4, 3, 32, 32).to(device), torch.randint(WIDTH, (4,)).to(device)
    return model.to(device), lambda: F.cross_entropy(model(images), labels)


def train_with_adamw(task, steps, device, enabled):
    libraries = pytest.importorskip("tests.model_libraries")
    torch.manual_seed(0)
    model, compute_loss = task(libraries, device)  # drawn on the CPU, so that every device trains on the same values
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-4)
    losses = []
    # TF32 would turn a difference in the last bit into one in the tenth.
    exact_convolutions = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with exact_convolutions, use_open_triton(enabled, device=device.type) as report:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = compute_loss()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, report


LAYER_NORM = ["native_layer_norm", "native_layer_norm_backward"]
# Over 50 steps and 12 seeds on the CPU, PyTorch's loss strays from itself by at most 3e-6, both in float64 and with
# noise of one ulp on each layer's output. Norms that are 0.1% off move it by 1e-3. At twice the learning rate, Llama
# amplifies rounding to 6e-4 on one seed.
LOSS_TOLERANCE = 2e-5


@pytest.mark.parametrize(
    ("task", "overloads"),
    [
        (gpt2, [*LAYER_NORM, "pow.Tensor_Scalar"]),
        (llama, ["mean.dim", "rsqrt", "neg", "cat", "silu", "silu_backward"]),
        (convnext, [*LAYER_NORM, "gelu", "gelu_backward"]),
    ],
    ids=["gpt2", "llama", "convnext"],
)
def test_real_model_tracks_native(task, overloads, device):
    steps = 2 if device.type == "cpu" else 50
    losses, report = train_with_adamw(task, steps, device, enabled=True)
    native_losses, _ = train_with_adamw(task, steps, device, enabled=False)
    expected = [*overloads, "add.Tensor", "mul.Tensor", "cross_entropy", "cross_entropy_backward"]
    assert not [overload for overload in expected if report.hits[overload] < steps], report
    assert losses[-1] < losses[0] * (1 if device.type == "cpu" else 0.7)
    torch.testing.assert_close(losses, native_losses, rtol=LOSS_TOLERANCE, atol=0)
