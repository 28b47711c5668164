"""Time the whole step of Hugging Face's Trainer on GPT-2, eager and ours: data, padding, clipping and optimizer too.

Each side goes through the same batches twice, and the second pass is timed. By then it has met every padded length,
as a long run soon has.
"""

import argparse
import json
import tempfile
from typing import NamedTuple

import torch

from tests.benchmark.checks import counts, default_device, is_small, overrides
from tests.benchmark.models.steps import clock, eager
from tests.model_libraries import transformers
from tests.padded_text import pad_to_longest, random_examples

ACCUMULATION = 2


class Size(NamedTuple):
    config: dict
    batch: int
    longest: int
    steps: int


FULL = Size({}, batch=16, longest=512, steps=10)
TINY = Size({"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}, batch=2, longest=8, steps=1)


class Stopwatch(transformers.TrainerCallback):
    """It waits for the device only at the end of a pass."""

    def __init__(self, steps, device):
        self.steps, self.device, self.readings = steps, device, []

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % self.steps == 0:
            self.readings.append(clock(self.device))


def _train(size, device):
    """Milliseconds for a step, and the mean loss."""
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size.config))
    examples = random_examples(size.steps * size.batch * ACCUMULATION, size.longest, model.config.vocab_size)
    stopwatch = Stopwatch(size.steps, device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=size.batch,
            gradient_accumulation_steps=ACCUMULATION,
            bf16=True,
            use_cpu=is_small(device),
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(model, arguments, pad_to_longest, examples * 2, callbacks=[stopwatch])
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    start, end = stopwatch.readings
    return (end - start) * 1e3 / size.steps, loss


def measure_trainer(device) -> dict:
    """On the CPU the model is tiny, and the times mean nothing."""
    size = TINY if is_small(device) else FULL
    with eager():
        eager_ms, eager_loss = _train(size, device)
    with overrides(device) as report:
        ms, loss = _train(size, device)
    return {
        "eager_step_ms": eager_ms,
        "step_ms": ms,
        "speed_up": eager_ms / ms,
        "eager_loss": eager_loss,
        "loss": loss,
        "timed_steps": size.steps,
        **counts(report),
    }


def main():
    argparse.ArgumentParser(prog="python -m tests.benchmark.models.trainer", description=__doc__).parse_args()
    device = default_device()
    print(json.dumps(measure_trainer(device), indent=2))
    if is_small(device):
        print("No GPU: these are times of a tiny model in the interpreter, and mean nothing.")


if __name__ == "__main__":
    main()
