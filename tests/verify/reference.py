"""Where float64 is computed: on the device under test, or on the CPU for a device that lacks or distrusts it."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Set by tests/conftest.py. The environment carries it into the processes that tests start.
VARIABLE = "XPU_EXTENSION_TEST_REFERENCE_DEVICE"
SKIP_REASON = "needs fp64 on the device"


def on_cpu():
    return os.environ.get(VARIABLE) == "cpu"


def moved(results):
    """The results, where the reference is."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results) if on_cpu() else results


def widened(tensor):
    """In float64, where the reference is. It moves first, so that the device converts nothing."""
    return moved(tensor).double()


def has_float64(values):
    return any(getattr(leaf, "dtype", leaf) is torch.float64 for leaf in tree_leaves(values))


def skip_if_float64(*values):
    """Skip the test if one of these tensors or dtypes is float64 and the device is not to be given that."""
    if on_cpu() and has_float64(values):
        pytest.skip(SKIP_REASON)
