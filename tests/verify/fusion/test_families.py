"""Tiny models of real families: what is fused, and that they train as before."""

import copy
import functools
from collections import Counter

import pytest
import torch
from torch import nn

from tests.model_libraries import timm, transformers
from tests.verify.fusion.compare import KERNELS, PRECISIONS, check_fuses, fused_ops
from tests.verify.fusion.modules import WIDTH, randomised, rows
from xpu_extension import fuse
from xpu_extension._custom_ops.activation import activation
from xpu_extension._fusion.patterns import gelu
from xpu_extension._fusion.program import Program
from xpu_extension._fusion.tracer.graph import Context

VOCABULARY = 32
DECODER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "head_dim": 32}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
T5 = {"d_model": WIDTH, "d_ff": WIDTH, "d_kv": 32, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
VIT = {"img_size": 32, "embed_dim": WIDTH, "depth": 1, "num_heads": 2}
LANGUAGE_MODELS = {
    "llama": ("llama", DECODER, {"rms_norm": 3, "gated_mlp": 1}),
    "mistral": ("mistral", DECODER, {"rms_norm": 3, "gated_mlp": 1}),
    "qwen3": ("qwen3", DECODER, {"rms_norm": 5, "gated_mlp": 1}),
    "gemma": ("gemma", DECODER, {"rms_norm": 3, "gated_mlp": 1}),
    "phi3": ("phi3", DECODER, {"rms_norm": 3, "gated_mlp": 1}),
    "cohere": ("cohere", DECODER, {"layer_norm": 2, "gated_mlp": 1}),
    "t5": ("t5", T5, {"rms_norm": 7}),
    "gated t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu"}, {"rms_norm": 7, "gated_mlp": 2}),
    "gpt2": ("gpt2", {"n_embd": WIDTH, "n_inner": WIDTH, "n_layer": 1, "n_head": 2}, {"tanh_gelu": 1}),
}
IMAGE_MODELS = {
    # ReLU would turn a rounding error near zero into another gradient.
    "resnet": (
        "resnet50_gn",
        {"layers": (1,) * 4, "channels": (32,) * 4, "output_stride": 8, "act_layer": "silu"},
        {"group_norm": 15},
    ),
    "swiglu": ("vit_tiny_patch16_224", VIT | {"mlp_layer": timm.layers.SwiGLU, "act_layer": "silu"}, {"gated_mlp": 1}),
    "glu": ("vit_tiny_patch16_224", VIT | {"mlp_layer": timm.layers.GluMlp, "act_layer": "silu"}, {"gated_mlp": 1}),
    "quick gelu": ("vit_tiny_patch16_224", VIT | {"act_layer": "quick_gelu"}, {"quick_gelu": 1}),
    "channels first": (
        "convnext_atto",
        {"depths": (1,) * 4, "dims": (WIDTH,) * 4, "norm_layer": timm.layers.RmsNorm2d, "ls_init_value": 1.0},
        {"rms_norm": 9},
    ),
}


def language_model(name):
    family, sizes, _ = LANGUAGE_MODELS[name]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens)
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    return randomised(auto.from_config(config)).eval()


def check_trains_alike(model, run, patterns, device):
    """`run(model)` gives the logits and the loss."""
    fused = copy.deepcopy(model.to(device))
    found = fuse(fused)
    assert Counter(one.pattern for one in found) == patterns, str(found)

    def train(model):
        logits, loss = run(model)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return logits.detach(), loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    with fused_ops(device) as report:
        ours = train(fused)
    kernels = Counter(KERNELS[one.pattern] + suffix for one in found for suffix in ("", "_backward"))
    assert dict(report.hits) == kernels
    for one, other in zip(ours, train(model), strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=1e-4 * float(other.abs().max()), check_stride=True)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_model(name, device):
    tokens = torch.randint(3, VOCABULARY, (2, 8)).to(device)

    def run(model):
        result = model(input_ids=tokens, labels=tokens)
        return result.logits, result.loss

    check_trains_alike(language_model(name), run, LANGUAGE_MODELS[name][2], device)


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_model(name, device):
    family, options, patterns = IMAGE_MODELS[name]
    model = randomised(timm.create_model(family, num_classes=8, **options)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 32, 32).to(device, memory_format=torch.channels_last)

    def run(model):
        logits = model(x)
        return logits, nn.functional.cross_entropy(logits, torch.arange(2, device=device))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_trains_alike(model, run, patterns, device)


@functools.cache
def parts():
    llama, gemma, cohere = (language_model(name).model.layers[0] for name in ("llama", "gemma", "cohere"))
    t5 = language_model("gated t5").encoder.block[0].layer[1]
    return {
        "llama norm": (llama.input_layernorm, "rms_norm"),
        "gemma norm": (gemma.input_layernorm, "rms_norm"),
        "cohere norm": (cohere.input_layernorm, "layer_norm"),
        "t5 norm": (t5.layer_norm, "rms_norm"),
        "llama mlp": (llama.mlp, "gated_mlp"),
        "gemma mlp": (gemma.mlp, "gated_mlp"),
        "t5 mlp": (t5.DenseReluDense, "gated_mlp"),
        "gpt2 mlp": (language_model("gpt2").transformer.h[0].mlp, "tanh_gelu"),
    }


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((f"{name} norm", one) for name in ("llama", "gemma", "cohere", "t5") for one in PRECISIONS),
        *((f"{name} mlp", one) for name in ("llama", "gemma", "t5", "gpt2") for one in ("bf16", "fp16", "autocast")),
    ],
)
def test_each_module_is_as_accurate(name, precision, device):
    module, pattern = copy.deepcopy(parts()[name])
    check_fuses(module, pattern, rows, device, PRECISIONS[precision])


def test_generation_gives_the_same_tokens(device):
    model = language_model("llama").to(device)
    generate = functools.partial(model.generate, torch.arange(3, 7, device=device)[None], max_new_tokens=3)
    native = generate()
    fuse(model)
    with fused_ops(device) as report:
        assert torch.equal(generate(), native)
    assert report.hits["fused_norm"] == 3 * report.hits["fused_activation"] > 0


class AlsoAdds(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.gpu
@pytest.mark.parametrize("projection", ["plain", "hooked", "more than a product"])
def test_gelu_rounds_for_the_next_product_only_if_nothing_can_tell(projection, device, monkeypatch):
    """CUDA's autocast runs GPT-2's `pow`, and so the rest of its GELU, in fp32."""
    mlp, dtypes = copy.deepcopy(parts()["gpt2 mlp"][0]), []
    if projection == "hooked":
        mlp.c_proj.register_forward_pre_hook(lambda module, args: None)
    elif projection == "more than a product":
        mlp.c_proj = AlsoAdds(WIDTH, WIDTH)
    fuse(mlp.to(device))

    def spy(x, up, form, dtype):
        dtypes.append(dtype)
        return activation(x, up, form, dtype)

    monkeypatch.setattr(gelu, "activation", spy)
    with fused_ops(device) as report, torch.autocast(device.type, torch.bfloat16):
        mlp(rows(device))
    assert report.hits["fused_activation"] == 1
    assert dtypes == [torch.bfloat16 if projection == "plain" else torch.float32]


@pytest.mark.parametrize("is_plain", [True, False])
def test_what_cuda_autocast_makes_of_gpt2_can_be_traced_anywhere(is_plain):
    mlp = copy.deepcopy(parts()["gpt2 mlp"][0])
    mlp.c_proj = mlp.c_proj if is_plain else AlsoAdds(WIDTH, WIDTH)
    context = Context(torch.float32, 3, torch.device("cuda", 0), torch.bfloat16, True)
    program = Program(mlp, context, (2, 8, WIDTH), ())
    assert program.can_run(mlp) == is_plain
    mlp.c_proj.register_forward_pre_hook(lambda module, args: None)
    assert not program.can_run(mlp)
