"""Libraries that wrap a module's forward, before or after `fuse`."""

import copy
import inspect
import pickle

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules
from accelerate.state import AcceleratorState
from torch import nn

from tests.verify.fusion.compare import check_agrees, fused_ops, with_fused_copy
from tests.verify.fusion.modules import GatedMLP, Layer, rows
from xpu_extension import fuse, unfuse


@pytest.mark.parametrize("order", ["hooks first", "fuse first"])
def test_device_map_hooks(order, device):
    module, x = Layer().to(device), rows(device)
    model = copy.deepcopy(module)
    if order == "fuse first":
        fuse(model)
    accelerate.dispatch_model(model, dict.fromkeys(("norm", "mlp"), str(x.device)), force_hooks=True)
    assert [one.name for one in fuse(model)] == ["norm", "mlp"]
    assert check_agrees(module, model, x).total() == 4
    unfuse(model)
    assert not check_agrees(module, model, x)
    fuse(model)
    remove_hook_from_submodules(model)
    assert check_agrees(module, model, x).total() == 4


def test_a_prepared_root_module_can_be_unwrapped(device):
    module, fused = with_fused_copy(GatedMLP(), device)
    x = rows(device)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
        with fused_ops(device) as report:
            accelerator.prepare(fused)(x)
        assert report.hits["fused_activation"] == 1
        assert accelerator.unwrap_model(fused, keep_fp32_wrapper=False) is fused
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert inspect.signature(fused.forward) == inspect.signature(module.forward)
    assert check_agrees(module, fused, x)
    assert check_agrees(module, copy.deepcopy(fused), x)
    check_agrees(module, pickle.loads(pickle.dumps(fused)), x)
    unfuse(fused)
    assert "forward" not in vars(fused)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_part_is_passed_over():
    assert len(fuse(nn.Sequential(torch.jit._script.script(nn.Tanh()), Layer()))) == 2
