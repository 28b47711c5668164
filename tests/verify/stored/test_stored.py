"""What a release stored still loads. The files in each version's folder were written by it, so never make them anew."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import xpu_extension
from tests.verify.compiler.against_eager import fusing
from tests.verify.fusion.compare import fused_ops
from tests.verify.fusion.modules import rms
from xpu_extension import extend

FOLDER = Path(__file__).parent / "version_1"
HITS, FALLBACKS = {"add.Tensor": 2}, {("add.Tensor", "empty tensor"): 1}


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def load(name, version=1):
        loaded = pickle.loads((FOLDER.with_name(f"version_{version}") / f"{name}.pickle").read_bytes())
        return loaded if request.param == "as stored" else pickle.loads(pickle.dumps(loaded))

    return load


def test_a_report_and_its_counters(load):
    report = load("report")
    assert (report.hits, report.fallbacks) == (load("hits"), load("fallbacks")) == (HITS, FALLBACKS)
    assert report.hits["add"] == load("hits")["add"] == 2
    assert "empty tensor (1)" in str(report)


def test_a_checked_report(load):
    report = load("checked_report")
    assert report.mismatches == load("mismatches")
    assert [(one.op, one.calls) for one in report.mismatches] == [("neg", 1)]
    assert "Checked 1 calls against PyTorch: 1 differed" in str(report)


def test_a_comparison(load):
    comparison = load("comparison")
    assert (comparison.device, comparison.runs, comparison.ops["add"].calls) == ("cpu", 8, 1)
    assert "add" in str(comparison)


def test_errors(load):
    assert (type(load("strict_error")), str(load("strict_error"))) == (xpu_extension.StrictError, "a message")
    assert (type(load("decline")), str(load("decline"))) == (extend.Unsupported, "a reason")


def test_the_list_from_fuse(load):
    found = load("fusions")
    assert [(one.name, one.pattern) for one in found] == [("0", "rms_norm"), ("1", "group_norm")]
    assert [miss.name for miss in found.near_misses] == ["2"]


def test_a_fused_model(load, device):
    model = load("fused_model").to(device)
    x = torch.randn(2, 4, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    with fused_ops(device) as report:
        y = model(x)
    torch.testing.assert_close(y, F.group_norm(rms(x) * torch.arange(4, device=device), 2))
    assert report.hits == {"fused_norm": 1, "channels_last_norm": 1}


def test_a_compiled_model_and_function(load, device):
    model, function = load("compiled", version=2)
    x = torch.randn(3, 4, device=device)
    with torch.no_grad(), fusing(device) as report:
        y = function(model.to(device)(x))
    torch.testing.assert_close(y, F.silu(rms(x) * torch.arange(4, device=device)))
    assert report.hits["compiled_graph"] == 2


def test_models_that_defer_their_logits_or_not(load, device):
    """Two fused and compiled with `defer_logits=True`, and one compiled with False."""
    tokens = torch.arange(5, device=device)
    results = [model.to(device)(tokens) for model in load("deferring", version=3)]
    assert [type(logits) is torch.Tensor for logits in results] == [False, False, True]
    assert all(torch.equal(logits, torch.full((5, 5), 3.0, device=device)) for logits in results)


def test_a_module_that_holds_the_function(load):
    module, x = load("module").eval(), torch.randn(3, 4)
    assert (module.dropout_ratio, module.function) == (0.25, xpu_extension.norm_multiply_dropout)
    torch.testing.assert_close(module(x, x), (F.layer_norm(x, (4,), eps=1e-3) + 1) * x)


def test_a_block(load):
    x = torch.ones(4)
    with load("block") as report:
        x * x + x
    assert report.hits == {"mul.Tensor": 1}


@pytest.mark.parametrize(("name", "module"), [("public_names", xpu_extension), ("extend_names", extend)])
def test_functions_and_classes(name, module, load):
    assert all(getattr(module, one.__name__) is one for one in load(name))


def test_the_names_of_ops_and_their_schemas():
    names = json.loads((FOLDER / "names.json").read_text())
    assert set(names["ops"]) <= set(xpu_extension.registered_ops())
    for schema in names["schemas"]:
        name = schema.removeprefix("xpu_extension::").partition("(")[0]
        assert str(getattr(torch.ops.xpu_extension, name).default._schema) == schema
