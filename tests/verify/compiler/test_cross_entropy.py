"""Cross entropy is spelled out anew in a compiled graph, so every option is held to eager's values and errors."""

import pytest
import torch
import torch.nn.functional as F

import xpu_extension
from tests.verify.compiler.harness import check_function

CLASSES = 11


def inputs(shape=(13,), dtype=torch.float32, ignored=-100):
    target = torch.randint(CLASSES, shape).where(torch.rand(shape) < 0.7, ignored)
    x = torch.randn(*shape[:1], CLASSES, *shape[1:]).to(dtype).requires_grad_()
    return x, target, (torch.rand(CLASSES) + 0.5).to(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "ignored"), [((13,), torch.float32, -100), ((3, 2, 5), torch.bfloat16, 4)], ids=str
)
def test_every_option(shape, dtype, ignored, device):
    def losses(x, target, weight):
        return [
            F.cross_entropy(x, target, weights, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
            for reduction in ("none", "mean", "sum")
            for weights, smoothing in [(None, 0.0), (weight, 0.0), (None, 0.25), (weight, 0.25)]
            if reduction == "mean" or (weights is None) == (smoothing == 0)
        ]

    check_function(losses, lambda: inputs(shape, dtype, ignored), device)


def test_all_ignored_and_impossible_classes(device):
    def losses(x, target):
        ignored = torch.full_like(target, -100)
        return F.cross_entropy(x, ignored), F.cross_entropy(x, ignored, reduction="sum"), F.cross_entropy(x, target)

    def build():
        x = torch.randn(6, CLASSES).index_fill(1, torch.tensor([0, 7]), -torch.inf)
        return x.requires_grad_(), torch.randint(1, 7, (6,))

    check_function(losses, build, device)


def test_probabilities_and_a_single_sample(device):
    def losses(x, target, weight):
        return F.cross_entropy(x, x.detach().cos().softmax(1), weight), F.cross_entropy(x[0], target[0].abs() % 3)

    check_function(losses, inputs, device)


ERRORS = {
    "a target too large": lambda x, target, weight: F.cross_entropy(x, target * 0 + CLASSES),
    "a negative target": lambda x, target, weight: F.cross_entropy(x, target * 0 - 1),
    "another batch size": lambda x, target, weight: F.cross_entropy(x, target[:1]),
    "too few weights": lambda x, target, weight: F.cross_entropy(x, target, weight[:1]),
    "weights of another dtype": lambda x, target, weight: F.cross_entropy(x, target, weight.half()),
    "an int32 target": lambda x, target, weight: F.cross_entropy(x, target.int()),
    "too much smoothing": lambda x, target, weight: F.cross_entropy(x, target, label_smoothing=1.5),
    "an unknown reduction": lambda x, target, weight: F.cross_entropy(x, target, reduction="all"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    """On the CPU, since on a GPU a bad target ends the process's use of the device."""
    arguments = inputs()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as native:
        ERRORS[name](*arguments)
    with xpu_extension.use_open_triton(device="cpu"), pytest.raises(native.type) as ours:
        xpu_extension.compile(ERRORS[name])(*arguments)
    assert str(ours.value) == str(native.value)
