"""A short training run inside a block follows the same run outside one."""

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
    assert not report.fallbacks
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(losses, native_losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(weights, native_weights, rtol=1e-4, atol=1e-5)
