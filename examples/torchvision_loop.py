"""Train a torchvision ResNet-50 in a plain loop. The weights and the images are random."""

import argparse
import time

import numpy
import torch
from torchvision import models

import xpu_extension

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200, help="optimizer steps")
parser.add_argument("--plain", action="store_true", help="leave out the xpu_extension line")
parser.add_argument("--tiny", action="store_true", help="a size that needs no GPU")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

if not options.plain:
    xpu_extension.enable()  # a block around the rest of the program, with no graph capture

if options.tiny:
    one_block = models.regnet.BlockParams([1], widths=[8], group_widths=[8], bottleneck_multipliers=[1], strides=[2])
    model, batch, side = models.RegNet(one_block, stem_width=8), 2, 8
else:
    model, batch, side = models.resnet50(), 128, 224
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
images, labels = torch.randn(batch, 3, side, side, device=device), torch.randint(1000, (batch,), device=device)

times = [time.perf_counter()]
for _ in range(options.steps):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        batch_loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
    batch_loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = batch_loss.item()
    times.append(time.perf_counter())

seconds = numpy.diff(times)
print(f"last loss {loss:.4f}, first step {seconds[0]:.1f} s, median step {1e3 * numpy.median(seconds):.1f} ms")
