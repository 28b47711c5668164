"""A small classifier made of the ops that we serve, and a comparison of whatever is done with it."""

import torch
import torch.nn.functional as F
from torch import nn

from xpu_extension import use_open_triton

BATCH, LENGTH, WIDTH, CLASSES = 2, 8, 32, 16
FORWARD = ("native_layer_norm", "_softmax", "gelu", "cat", "copy_", "add.Tensor")
BACKWARD = ("native_layer_norm_backward", "_softmax_backward_data", "gelu_backward")
FUSED = ("_fused_rms_norm", "_fused_rms_norm_backward", "cross_entropy", "cross_entropy_backward")
EVERYTHING = (*FORWARD, *BACKWARD, *FUSED)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        attended = (normed @ normed.mT / WIDTH).softmax(-1) @ normed
        return x + self.down(F.gelu(self.up(torch.cat([normed, attended], -1))))


class SmallModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.norm, self.head = Mixer(), nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, labels):
        by_position = self.head(self.norm(self.mixer(x))).transpose(0, 1).contiguous()
        return F.cross_entropy(by_position.flatten(0, 1), labels)


def build(device, batch_seed=0):
    """The model, an input and its labels, with the same values on every device."""
    torch.manual_seed(0)
    model = SmallModel()
    torch.manual_seed(batch_seed)
    x, labels = torch.randn(BATCH, LENGTH, WIDTH), torch.randint(CLASSES, (BATCH * LENGTH,))
    return model.to(device), x.to(device).requires_grad_(), labels.to(device)


def step(model, x, labels):
    """The loss and every gradient."""
    loss = model(x, labels)
    loss.backward()
    return loss.detach(), x.grad, [parameter.grad for parameter in model.parameters()]


def assert_served(report, hits):
    assert not [overload for overload in hits if not report.hits[overload]], str(report)


def check_model(run, hits, device):
    """`run(model, x, labels)` gives in a block what it gives outside, and reaches the kernels of `hits`."""
    native = run(*build(device))
    args = build(device)
    with use_open_triton(device=device.type, strict=True) as report:
        ours = run(*args)
    assert_served(report, hits)
    torch.testing.assert_close(ours, native)
