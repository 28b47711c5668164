"""Fine-tune a Llama with LoRA under Hugging Face's Trainer. The weights and the text are random."""

import argparse
import time

import numpy
import peft
import torch
import transformers

import xpu_extension

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100, help="optimizer steps")
parser.add_argument("--plain", action="store_true", help="leave out the xpu_extension line")
parser.add_argument("--tiny", action="store_true", help="a size that needs no GPU")
options = parser.parse_args()
on_gpu = torch.cuda.is_available()
torch.manual_seed(0)

vocabulary, width, layers, heads, batch, length = (
    (32, 16, 1, 2, 2, 8) if options.tiny else (128256, 2048, 8, 32, 4, 1024)
)
config = transformers.LlamaConfig(
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=4 * width,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    use_cache=False,
)
with torch.device("cuda" if on_gpu else "cpu"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

if not options.plain:
    xpu_extension.compile(model)


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        times.append(time.perf_counter())


# Every example has the same length, as after packing, so one plan serves every step.
examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(vocabulary, (16 * batch, length))]
arguments = transformers.TrainingArguments(
    max_steps=options.steps,
    per_device_train_batch_size=batch,
    learning_rate=2e-4,
    bf16=on_gpu,
    dataloader_pin_memory=on_gpu,
    output_dir=".",
    save_strategy="no",
    report_to="none",
)
trainer = transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Clock])
times = [time.perf_counter()]
loss = trainer.train().training_loss

seconds = numpy.diff(times)
print(f"mean loss {loss:.4f}, first step {seconds[0]:.1f} s, median step {1e3 * numpy.median(seconds):.1f} ms")
