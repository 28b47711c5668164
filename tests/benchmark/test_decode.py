"""Token-by-token generation, which is bound by the host: Llama with random weights, 16 new tokens, batch 1."""

import contextlib
import statistics
import time

import pytest
import torch

from tests.benchmark.cases import Case
from tests.benchmark.checks import is_small, overrides
from tests.benchmark.results import HOST_GROUP
from tests.launchers import unregister

FULL = {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}


@pytest.fixture(scope="module")
def model(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        num_attention_heads=32, num_key_value_heads=8, **(SMALL if is_small(device) else FULL)
    )
    with device:
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


@pytest.mark.parametrize(
    ("case", "lengths"),
    [
        (Case("decode after 32 tokens", HOST_GROUP, None, None, ("add.Tensor",), 0), [32] * 31),
        (Case("decode after a new prompt length each time", HOST_GROUP, None, None, ("add.Tensor",), 0), range(33, 56)),
    ],
    ids=["same length", "new lengths"],
)
def test_decode(case, lengths, model, results, device):
    tokens = 2 if is_small(device) else 16

    def generate(prompt, block):
        unregister()  # in case a library's thread has kept the overrides installed
        start = time.perf_counter()
        with block as report:
            output = model.generate(
                prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
            )
            assert len(output[0].tolist()) == prompt.shape[1] + tokens
        assert report is None or all(report.hits[overload] for overload in case.overloads)
        return (time.perf_counter() - start) * 1e6

    with results.record(case, "native") as native, results.record(case, "ours") as ours:
        native_times, our_times, seen = [], [], set()
        for length in lengths[:1] if is_small(device) else lengths:
            prompt = torch.randint(1, model.config.vocab_size, (1, length), device=device)
            if length not in seen:  # PyTorch's own libraries also plan for a new length, which neither side should pay
                generate(prompt, contextlib.nullcontext())
                seen.add(length)
            sides = [(native_times, contextlib.nullcontext()), (our_times, overrides(device))]
            for times, block in sides[:: 1 if len(our_times) % 2 else -1]:
                times.append(generate(prompt, block))
        native["host_us"], ours["host_us"] = statistics.median(native_times), statistics.median(our_times)
