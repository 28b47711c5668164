"""`fuse` and `unfuse` themselves: arguments, the list, and what they leave untouched."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

from tests.verify.fusion.compare import check_agrees, fused_ops, step, with_fused_copy
from tests.verify.fusion.modules import WIDTH, Layer, images, norm_with, rms, rows
from xpu_extension import fuse, unfuse

BOTH = [("norm", "rms_norm"), ("mlp", "gated_mlp")]


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def test_parameters_classes_and_signatures_stay():
    def summary(model):
        modules = [(name, one, type(one), inspect.signature(one.forward)) for name, one in model.named_modules()]
        return [(name, id(one)) for name, one in model.named_parameters()], list(model.state_dict()), modules

    model = Layer()
    before = summary(model), repr(model), torch.get_rng_state().tolist()
    assert fuse(model) == BOTH
    assert (summary(model), repr(model), torch.get_rng_state().tolist()) == before


def test_fusing_twice_changes_nothing():
    model = Layer()
    found, once = fuse(model), attributes(model)
    assert (fuse(model), attributes(model)) == (found, once)


def test_unfuse_leaves_no_trace(device):
    model = Layer().to(device)
    before = attributes(model)
    fuse(model)
    for _ in range(2):
        unfuse(model)
        assert attributes(model) == before
    assert not check_agrees(model, model, rows(device))


def test_outside_a_block(device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device)
    torch.testing.assert_close(step(fused, x), step(module, x), rtol=0, atol=0)


@pytest.mark.parametrize("exclude", ["rms_norm", ["rms_norm", "group_norm"], {"rms_norm"}, "RMSNorm, group norm"])
def test_exclude_also_undoes_an_earlier_fuse(exclude, device):
    module, fused = with_fused_copy(Layer(), device)
    assert fuse(fused, exclude=exclude) == BOTH[1:]
    assert set(check_agrees(module, fused, rows(device))) == {"fused_activation", "fused_activation_backward"}


def test_excluding_group_norm_keeps_native_strides(device):
    module, x = nn.GroupNorm(8, WIDTH).to(device), images(device)
    native = module(x)
    assert not fuse(module, exclude="group_norm")
    with fused_ops(device):
        torch.testing.assert_close(module(x), native, check_stride=True)


def test_bad_arguments_change_nothing():
    model = Layer()
    before = attributes(model)
    with pytest.raises(ValueError, match=r"unknown pattern 'rsm_norm'.*rms_norm"):
        fuse(model, exclude="rsm_norm")
    with pytest.raises(ValueError, match="unknown pattern 3"):
        fuse(model, exclude=3)
    for function in (fuse, unfuse):
        with pytest.raises(TypeError, match="not list"):
            function([model])
    assert attributes(model) == before


def test_the_printed_list():
    found = fuse(nn.Sequential(Layer(), Layer(), norm_with(lambda self, x: rms(x) * 2)))
    assert len(found) == 4
    assert str(found).splitlines() == [
        "Fused 4 modules",
        "    2  *.norm  rms_norm",
        "    2  *.mlp   gated_mlp",
        "Left alone",
        "    1  2  its formula is not that of RMS norm or layer norm",
    ]


def test_a_replaced_forward_is_kept():
    model = Layer()
    model.norm.forward = torch.neg
    assert fuse(model).near_misses == [("norm", "its forward was replaced")]
    unfuse(model)
    assert model.norm.forward is torch.neg


@pytest.mark.parametrize("forward", [lambda self, x, gate: rms(x) * gate.sigmoid(), lambda self, x, y: rms(x + y)])
def test_a_second_argument_is_named_as_the_reason(forward):
    assert fuse(norm_with(forward)).near_misses == [("", "its forward does not take just one tensor")]


def test_pytorchs_rms_norm_is_listed_with_its_limit():
    assert "weight's dtype" in fuse(nn.RMSNorm(WIDTH)).near_misses[0].reason


def test_a_call_that_runs_unfused_is_counted(device):
    module, x = norm_with(lambda self, x, residual=0: rms(x + residual if residual else x)).to(device), rows(device)
    fuse(module)
    with fused_ops(device) as report:
        torch.testing.assert_close(copy.deepcopy(module)(x, 1), rms(x + 1))
    assert report.fallbacks == {("fused_norm", "called with keywords or further arguments"): 1}


def test_a_whole_model_is_no_near_miss():
    class Capped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer()])

        def forward(self, x):
            return torch.tanh(self.layers[0](x[:, -1:].cumsum(0)))

    found = fuse(Capped())
    assert (len(found), found.near_misses) == (2, [])


def test_a_keyword_call(device):
    module, fused = with_fused_copy(Layer(), device)
    x = rows(device)
    torch.testing.assert_close(fused.norm(hidden=x), module.norm(x))


def test_a_deleted_model_is_freed_without_the_collector(device):
    gc.disable()
    try:
        model = Layer().to(device)
        fuse(model)
        with fused_ops(device):
            model(rows(device))
        references = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
        del model
        assert not [reference() for reference in references if reference() is not None]
    finally:
        gc.enable()
