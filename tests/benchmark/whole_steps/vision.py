"""The workloads on images. Each builds on the default device, at full size or `small`."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from tests.benchmark.whole_steps.steps import ADAMW, SGD, Inference, Training, library


def _classification(model, batch, optimizer, small, memory_format=torch.contiguous_format):
    batch, side = (2, 64) if small else (batch, 224)
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=memory_format)
    labels = torch.randint(model.num_classes, (batch,))
    model.to(memory_format=memory_format)
    return Training(model, lambda net: F.cross_entropy(net(images), labels, label_smoothing=0.1), optimizer=optimizer)


def resnet50(small, memory_format=torch.channels_last):
    sizes = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 4), "num_classes": 10} if small else {}
    return _classification(library("timm").create_model("resnet50", **sizes), 128, SGD, small, memory_format)


def resnet50_nchw(small):
    return resnet50(small, torch.contiguous_format)


def deit_amp(small):
    sizes = {"img_size": 64, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 10} if small else {}
    model = library("timm").create_model("deit3_small_patch16_224", drop_path_rate=0.1, **sizes)
    return _classification(model, 192, ADAMW, small)


class UNet(nn.Module):
    def __init__(self, widths, classes):
        super().__init__()
        self.encoder = nn.ModuleList(itertools.starmap(self._stage, itertools.pairwise((3, *widths))))
        self.decoder = nn.ModuleList(self._stage(deep + skip, skip) for deep, skip in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _stage(inputs, width):
        stage = nn.Sequential()
        for channels in (inputs, width):
            stage.extend([nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)])
        return stage

    def forward(self, images):
        features = [self.encoder[0](images)]
        for stage in self.encoder[1:]:
            features.append(stage(F.max_pool2d(features[-1], 2)))
        x = features.pop()
        for stage in self.decoder:
            x = stage(torch.cat([features.pop(), F.interpolate(x, scale_factor=2, mode="bilinear")], 1))
        return self.head(x)


def segmentation(small):
    widths, batch, side = ((2, 4), 2, 8) if small else ((32, 64, 128, 256, 512), 32, 256)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(21, (batch, side, side))
    return Training(UNet(widths, 21), lambda model: F.cross_entropy(model(images), labels), optimizer=ADAMW)


def detection(small):
    few_boxes = {"min_size": 64, "rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 8}
    model = library("torchvision.models.detection").fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, **(few_boxes if small else {"min_size": 640})
    )
    images = [torch.rand(3, 480, 640) for _ in range(1 if small else 4)]
    boxes, labels = torch.tensor([[20.0, 30, 200, 300], [100, 80, 400, 350]]), torch.tensor([1, 2])
    targets = [{"boxes": boxes, "labels": labels} for _ in images]
    return Training(model, lambda model: sum(model(images, targets).values()), optimizer=SGD)


def dit(small):
    heads, head_size, layers, batch, side = (2, 8, 1, 2, 8) if small else (12, 64, 12, 64, 32)
    model = library("diffusers").DiTTransformer2DModel(
        num_attention_heads=heads, attention_head_dim=head_size, num_layers=layers, sample_size=side
    )
    latents, (times, classes) = torch.randn(batch, 4, side, side), torch.randint(1000, (2, batch))
    return Training(model, lambda model: F.mse_loss(model(latents, times, classes).sample, latents), optimizer=ADAMW)


def sd_unet(small):
    sizes = {"block_out_channels": (8,) * 4, "norm_num_groups": 2, "attention_head_dim": 2, "layers_per_block": 1}
    dtype, batch, side = (torch.float32, 1, 16) if small else (torch.float16, 8, 64)
    model = library("diffusers").UNet2DConditionModel(cross_attention_dim=768, **(sizes if small else {}))
    model = model if small else model.half()
    latents, text = torch.randn(batch, 4, side, side, dtype=dtype), torch.randn(batch, 77, 768, dtype=dtype)
    time = torch.tensor(500)
    return Inference(model.eval(), lambda model: model(latents, time, text).sample)
