"""Train a transformer encoder to classify text with Lightning. The weights and the text are random."""

import argparse
import time

import lightning
import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import xpu_extension

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200, help="optimizer steps")
parser.add_argument("--plain", action="store_true", help="leave out the xpu_extension line")
parser.add_argument("--tiny", action="store_true", help="a size that needs no GPU")
options = parser.parse_args()
torch.manual_seed(0)

vocabulary, width, layers, heads, batch, length = (
    (32, 16, 1, 2, 2, 8) if options.tiny else (32000, 768, 12, 12, 64, 256)
)
CLASSES = 4


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.words(tokens) + self.positions).mean(1))

    def training_step(self, examples: list[torch.Tensor]) -> torch.Tensor:
        tokens, labels = examples
        loss = nn.functional.cross_entropy(self(tokens), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *args: object) -> None:
        times.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


model = Classifier()

if not options.plain:
    xpu_extension.compile(model)  # this compiles `forward`, which `training_step` calls

count = options.steps * batch
data = TensorDataset(torch.randint(vocabulary, (count, length)), torch.randint(CLASSES, (count,)))
precision = "bf16-mixed" if torch.cuda.is_available() else "32-true"
trainer = lightning.Trainer(max_epochs=1, devices=1, precision=precision, logger=False, enable_checkpointing=False)
times = [time.perf_counter()]
trainer.fit(model, DataLoader(data, batch))
loss = trainer.callback_metrics["loss"].item()

seconds = numpy.diff(times)
print(f"last loss {loss:.4f}, first step {seconds[0]:.1f} s, median step {1e3 * numpy.median(seconds):.1f} ms")
