"""Generate text with a Qwen3 and a static cache. The weights and the prompts are random."""

import argparse
import time

import numpy
import torch
import transformers

import xpu_extension

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400, help="new tokens for each prompt")
parser.add_argument("--plain", action="store_true", help="leave out the xpu_extension line")
parser.add_argument("--tiny", action="store_true", help="a size that needs no GPU")
options = parser.parse_args()
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)

# At full size these are the shapes of Qwen3-0.6B.
vocabulary, width, layers, heads, batch, length = (
    (32, 16, 1, 2, 2, 4) if options.tiny else (151936, 1024, 28, 16, 8, 200)
)
config = transformers.Qwen3Config(
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=3 * width,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=heads // 2,
    head_dim=2 * width // heads,
)
with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

if not options.plain:
    xpu_extension.compile(model)


def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    times.append(time.perf_counter())
    return scores


prompts = torch.randint(vocabulary, (batch, length), device=device)
times = [time.perf_counter()]
tokens = model.generate(
    prompts,
    attention_mask=torch.ones_like(prompts),
    max_new_tokens=options.steps,
    cache_implementation="static",  # every new token then has the same shapes
    disable_compile=True,  # or transformers calls torch.compile itself
    logits_processor=[note_time],
)[:, length:]

seconds = numpy.diff(times)
wait = seconds[:2].sum()  # the prompt and the first new token differ in shape, so each is captured
print(f"{tokens.numel()} tokens, first two steps {wait:.1f} s, median step {1e3 * numpy.median(seconds):.1f} ms")
