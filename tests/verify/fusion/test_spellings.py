"""However a pattern is spelt, it is fused, and is as accurate as before."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.verify.fusion.compare import PRECISIONS, check_agrees, check_fuses, fused_ops, with_fused_copy
from tests.verify.fusion.modules import (
    ROOT_TWO_OVER_PI,
    WIDTH,
    GatedMLP,
    LlamaRMSNorm,
    images,
    mlp_with,
    norm_with,
    randomised,
    rms,
    rows,
    tanh_gelu,
)


def in_place(self, x):
    variance = x.square().mean(-1, keepdim=True)
    variance += self.eps
    return x * variance.rsqrt_() * self.weight


def by_means(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return self.weight * (centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + self.eps)) + self.bias


def by_var(self, x):
    wide = x.float()
    variance = wide.var(-1, unbiased=False, keepdim=True)
    return ((wide - wide.mean(-1, keepdim=True)) * (variance + self.eps).rsqrt() * self.weight).to(x.dtype)


def by_var_mean(self, x):
    variance, mean = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + self.eps) * (1 + self.weight) + self.bias


def channels_first(self, x):
    centred = x - x.mean(1, keepdim=True)
    y = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + self.eps)
    return self.weight[:, None, None] * y + self.bias[:, None, None]


def chunked(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.down(up * self.act(gate))


def sigmoid_spelt_out(self, x):
    gate = self.gate(x)
    return self.down(gate * torch.sigmoid(gate) * self.up(x))


RMS_NORMS = {
    "cast, then weight": LlamaRMSNorm.forward,
    "weight, then cast": lambda self, x: (self.weight * rms(x.float())).to(x.dtype),
    "1 + weight": lambda self, x: (rms(x.float()) * (1.0 + self.weight.float())).type_as(x),
    "no cast": lambda self, x: rms(x) * self.weight,
    "no weight": lambda self, x: rms(x.to(torch.float32)).to(dtype=x.dtype),
    "sum / d": lambda self, x: x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + self.eps).sqrt() * self.weight,
    "power": lambda self, x: x * ((x**2).mean(dim=[-1], keepdim=True) + self.eps) ** -0.5 * self.weight,
    "in place": in_place,
}
LAYER_NORMS = {"means": by_means, "var": by_var, "var_mean": by_var_mean}
GELUS = {
    "tanh": ("tanh_gelu", lambda self, x: tanh_gelu(x)),
    "factored": ("tanh_gelu", lambda self, x: x * (torch.tanh(x * ROOT_TWO_OVER_PI * (1 + 0.044715 * x * x)) + 1) / 2),
    "quick": ("quick_gelu", lambda self, x: x * torch.sigmoid(1.702 * x)),
}
MLPS = {
    "module": GatedMLP.forward,
    "functional": lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x)),
    "in place": lambda self, x: self.down(F.silu(self.gate(x), inplace=True) * self.up(x)),
    "gelu": lambda self, x: self.down(self.up(x) * F.gelu(self.gate(x))),
    "tanh gelu": lambda self, x: self.down(F.gelu(self.gate(x), approximate="tanh") * self.up(x)),
    "sigmoid": sigmoid_spelt_out,
    "chunked": chunked,
}
IMAGE_NORMS = {
    "group_norm": lambda: nn.GroupNorm(8, WIDTH),
    "instance_norm": lambda: nn.InstanceNorm2d(WIDTH, affine=True),
}
SAME_DTYPES = ["fp32", "bf16", "fp16", "autocast"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", [*RMS_NORMS, *LAYER_NORMS])
def test_norm(name, precision, device):
    pattern = "rms_norm" if name in RMS_NORMS else "layer_norm"
    check_fuses(norm_with((RMS_NORMS | LAYER_NORMS)[name]), pattern, rows, device, PRECISIONS[precision])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("pattern", "forward"),
    [("layer_norm", channels_first), ("rms_norm", lambda self, x: rms(x, dim=1) * self.weight.view(1, -1, 1, 1))],
)
def test_channels_first_norm(pattern, forward, memory_format, device):
    check_fuses(norm_with(forward), pattern, functools.partial(images, memory_format=memory_format), device)


@pytest.mark.parametrize("precision", [*SAME_DTYPES, "autocast of bf16"])
@pytest.mark.parametrize("name", GELUS)
def test_gelu(name, precision, device):
    pattern, forward = GELUS[name]
    check_fuses(norm_with(forward), pattern, rows, device, PRECISIONS[precision])


@pytest.mark.parametrize("precision", SAME_DTYPES)
@pytest.mark.parametrize("name", MLPS)
def test_gated_mlp(name, precision, device):
    check_fuses(mlp_with(MLPS[name]), "gated_mlp", rows, device, PRECISIONS[precision])


@pytest.mark.parametrize("precision", SAME_DTYPES)
@pytest.mark.parametrize("pattern", IMAGE_NORMS)
def test_channels_last_stays_channels_last(pattern, precision, device):
    ours, _, _ = check_fuses(randomised(IMAGE_NORMS[pattern]()), pattern, images, device, PRECISIONS[precision])
    assert all(one.is_contiguous(memory_format=torch.channels_last) for one in ours[:2])


@pytest.mark.parametrize("pattern", IMAGE_NORMS)
def test_contiguous_images_are_left_to_pytorch(pattern, device):
    x = images(device, memory_format=torch.contiguous_format)
    assert not check_agrees(*with_fused_copy(randomised(IMAGE_NORMS[pattern]()), device), x)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("pattern", "forward"), [("rms_norm", LlamaRMSNorm.forward), ("layer_norm", by_means), GELUS["tanh"]]
)
def test_rounding_once_is_closer_to_float64(pattern, forward, precision, device):
    ours, native, reference = check_fuses(norm_with(forward), pattern, rows, device, PRECISIONS[precision])
    for index in (0, 1):
        assert (ours[index] - reference[index]).norm() <= (native[index] - reference[index]).norm()


def test_a_gated_mlp_does_not_store_its_activation(device):
    def saved_by(module):
        saved = []
        with fused_ops(device), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            module(rows(device))
        return len({tensor.data_ptr() for tensor in saved if tensor.numel() == 16 * WIDTH})

    assert [saved_by(one) for one in with_fused_copy(GatedMLP(), device)] == [5, 4]


@pytest.mark.parametrize(
    "view",
    [lambda x: x[0, 0], lambda x: x[None], lambda x: x.transpose(0, 1), lambda x: x[:, ::2], lambda x: x[..., :1]],
    ids=["one row", "rank 4", "transposed", "sliced", "broadcast against the weight"],
)
def test_other_ranks_and_layouts(view, device):
    module, fused = with_fused_copy(LlamaRMSNorm(), device)
    x = view(rows(device))
    with fused_ops(device):
        torch.testing.assert_close(fused(x), module(x), check_stride=True)


def test_empty_and_wrong_inputs_behave_as_before(device):
    _, fused = with_fused_copy(LlamaRMSNorm(), device)
    with fused_ops(device):
        assert fused(rows(device)[:0]).shape == (0, 8, WIDTH)
        with pytest.raises(RuntimeError, match="must match the size"):
            fused(rows(device)[..., :5])


def test_a_gated_mlp_takes_in_a_hand_written_activation(device):
    class GELU(nn.Module):
        def forward(self, x):
            return tanh_gelu(x)

    module = GatedMLP()
    module.act = GELU()
    check_fuses(module, "gated_mlp", rows, device)


def test_under_a_torch_function_mode(device):
    module, fused = with_fused_copy(GatedMLP(), device)
    with torch.device(device):
        assert check_agrees(module, fused, rows(device))["fused_activation"] == 1
