"""A pretrained model generates the same text inside a block. It downloads 350 MB, so it runs only when asked for."""

import os

import pytest
import torch

NAME = "distilbert/distilgpt2"
VARIABLE = "XPU_EXTENSION_TEST_PRETRAINED"


@pytest.mark.skipif(os.environ.get(VARIABLE) != "1", reason=f"set {VARIABLE}=1 to download {NAME}")
def test_greedy_tokens_are_natives(block, device):
    from tests.model_libraries import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).to(device, torch.float32)
    prompt = tokenizer("The history of computing began when", return_tensors="pt").to(device)
    count = 6 if device.type == "cpu" else 40

    def generate():
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": tokenizer.eos_token_id}
        return model.generate(**prompt, **options, do_sample=False)[0].tolist()

    with block() as report:
        tokens = generate()
    assert report.hits["native_layer_norm"] >= (2 * model.config.n_layer + 1) * count
    assert report.hits["pow.Tensor_Scalar"] >= model.config.n_layer * count
    assert tokens == generate()
