"""transformers and timm. Import them from here, because both import torchvision, which may need help."""

import torch

__all__ = ["timm", "transformers"]

try:
    import torchvision
except RuntimeError as error:
    if "torchvision::nms" not in str(error):
        raise
    # A CUDA build of torchvision cannot load its operators beside a CPU build of torch, yet its import looks up these
    # two. No model here calls them, so declaring them is enough.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision  # noqa: F401

import timm
import transformers
