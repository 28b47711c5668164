"""The benchmark's models, with random weights and one fixed batch. Their small versions are for the interpreter."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.model_libraries import timm, transformers

# Named here and not on use, because transformers imports lazily and forked processes should inherit these.
GPT2, BERT, LLAMA = transformers.GPT2LMHeadModel, transformers.BertForMaskedLM, transformers.LlamaForCausalLM


@dataclass
class Training:
    """A step is forward and backward, with no optimizer. `model` may be replaced, as by its compiled version."""

    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]

    def step(self) -> torch.Tensor:
        self.model.zero_grad(set_to_none=True)
        loss = self.loss(self.model)
        loss.backward()
        return loss.detach()


@dataclass
class Decoding:
    """A step is the greedy generation of `tokens` new tokens, which it returns."""

    model: nn.Module
    prompt: torch.Tensor
    tokens: int

    def step(self) -> torch.Tensor:
        output = self.model.generate(
            self.prompt, min_new_tokens=self.tokens, max_new_tokens=self.tokens, do_sample=False, pad_token_id=0
        )
        return output[:, self.prompt.shape[1] :]

    def draw_prompt(self, length: int):
        self.prompt = torch.randint(1, self.model.config.vocab_size, (1, length), device=self.prompt.device)


@dataclass(frozen=True)
class Model:
    make: Callable[[bool], Training | Decoding]  # make(small), on the default device
    trains: bool = True

    def build(self, device, small=False) -> Training | Decoding:
        """The same weights and batch every time. Call it outside any block."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.make(small)


def _language_training(model, shape, autocast=False):
    tokens = torch.randint(model.config.vocab_size, shape)

    def loss(model):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            return model(input_ids=tokens, labels=tokens).loss

    return Training(model.train(), loss)


def _gpt2(small):
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 67, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2(transformers.GPT2Config(**(sizes if small else {})))
    model.loss_type = "ForCausalLM"  # the default, which transformers warns about when it has to assume it
    return _language_training(model, (2, 8) if small else (16, 1024), autocast=True)


def _bert(small):
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "vocab_size": 67,
    }
    model = BERT(transformers.BertConfig(**(sizes if small else {})))
    return _language_training(model.bfloat16(), (2, 8) if small else (64, 512))


def _llama_model(small):
    config = transformers.LlamaConfig(
        num_hidden_layers=1 if small else 8,
        hidden_size=32 if small else 2048,
        intermediate_size=64 if small else 8192,
        num_attention_heads=4 if small else 32,
        num_key_value_heads=2 if small else 8,
        vocab_size=64 if small else 32000,
    )
    return LLAMA(config).bfloat16()


def _llama(small):
    return _language_training(_llama_model(small), (2, 8) if small else (4, 2048))


def _decode(small):
    model = _llama_model(small).eval()
    return Decoding(model, torch.randint(1, model.config.vocab_size, (1, 4 if small else 32)), 2 if small else 16)


def _classifier(name, memory_format, small_sizes, small):
    model = timm.create_model(name, **({"num_classes": 10, **small_sizes} if small else {}))
    model.to(torch.bfloat16, memory_format=memory_format).train()
    batch, side = (2, 32) if small else (128, 224)
    images = torch.randn(batch, 3, side, side, dtype=torch.bfloat16).contiguous(memory_format=memory_format)
    labels = torch.randint(model.num_classes, (batch,))
    return Training(model, lambda model: F.cross_entropy(model(images), labels))


def _timm(name, memory_format=torch.contiguous_format, **small_sizes):
    return Model(functools.partial(_classifier, name, memory_format, small_sizes))


def _instnorm(small):
    channels, blocks, batch, side = (4, 1, 2, 8) if small else (64, 6, 16, 256)
    model = nn.Sequential(nn.Conv2d(3, channels, 3, padding=1))
    for _ in range(blocks):
        model.extend([nn.InstanceNorm2d(channels, affine=True), nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1)])
    images = torch.randn(batch, 3, side, side, dtype=torch.bfloat16)
    # It has no classes, so its loss is the mean square of its output.
    return Training(model.bfloat16().train(), lambda model: model(images).square().mean())


MODELS: dict[str, Model] = {
    "gpt2": Model(_gpt2),
    "bert": Model(_bert),
    "llama": Model(_llama),
    "vit": _timm("vit_base_patch16_224", img_size=32, embed_dim=32, depth=1, num_heads=2),
    "swin": _timm(
        "swin_tiny_patch4_window7_224", img_size=32, embed_dim=8, depths=(2, 1), num_heads=(1, 2), window_size=4
    ),
    "convnext": _timm("convnext_tiny", torch.channels_last, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "resnet_gn": _timm("resnet50_gn", torch.channels_last, layers=(1, 1, 1, 1), channels=(32, 32, 32, 32)),
    "instnorm": Model(_instnorm),
    "decode": Model(_decode, trains=False),
}
