"""The model benchmark on the small models. Nothing here depends on a time."""

import inspect
import os
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import xpu_extension
from tests.benchmark.checks import overrides
from tests.benchmark.results import MODEL_GROUP, Results
from xpu_extension._fusion import program

pytest.importorskip("tests.benchmark.models.zoo")

from tests.benchmark.models import measurements, profile
from tests.benchmark.models.agreement import SEED, disagreement
from tests.benchmark.models.isolation import in_fresh_process
from tests.benchmark.models.schedule import measure_models
from tests.benchmark.models.zoo import LLAMA, MODELS

# In millions.
PARAMETERS = {
    "gpt2": 124.44,
    "bert": 109.51,
    "llama": 617.65,
    "vit": 86.57,
    "swin": 28.29,
    "convnext": 28.59,
    "resnet_gn": 25.56,
    "instnorm": 0.22,
    "decode": 617.65,
}


@pytest.mark.parametrize("name", MODELS)
def test_full_model_has_its_size(name):
    model = MODELS[name].build("meta").model
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 2) == PARAMETERS[name]
    assert model.training == MODELS[name].trains


@pytest.mark.parametrize("name", MODELS)
def test_small_model_agrees_with_eager(name, device):
    workload = MODELS[name].build(device, small=True)
    torch.manual_seed(SEED)
    with overrides(device) as report:
        result = workload.step()
    assert report.hits
    assert disagreement(workload, result) is None


@pytest.mark.parametrize(
    ("loss_scale", "gradient_scale", "reason"),
    [(1.05, 1, "the loss is"), (torch.nan, 1, "the loss is nan"), (1, 2, "the gradient norm is")],
)
def test_wrong_step_disagrees(loss_scale, gradient_scale, reason):
    workload = MODELS["llama"].build("cpu", small=True)
    loss = workload.step()
    for parameter in workload.model.parameters():
        parameter.grad *= gradient_scale
    assert reason in disagreement(workload, loss * loss_scale)


def test_wrong_tokens_disagree():
    workload = MODELS["decode"].build("cpu", small=True)
    assert "chosen tokens" in disagreement(workload, workload.step() // 2)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that it is restored
    return tmp_path


def test_time_does_not_count_without_a_hit(monkeypatch, cache):
    monkeypatch.setattr(measurements, "overrides", lambda device: xpu_extension.use_open_triton(False))
    assert measurements.cold_start("instnorm", "cpu", cache)["error"] == "no Triton kernel ran"
    assert measurements.fused_run("llama", "cpu", cache)["error"] == "no fused op ran"


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet_gn", "decode"])
def test_fused_model_counts(name, cache):
    entry = measurements.fused_run(name, "cpu", cache)
    assert "error" not in entry
    assert entry["fused_modules"]
    assert {"fuse_s", "step_ms", "eager_step_ms"} <= set(entry)


@pytest.mark.parametrize(("name", "modules"), [("bert", 0), ("instnorm", 1)])
def test_model_that_fuse_leaves_unchanged_is_not_timed(name, modules, cache):
    entry = measurements.fused_run(name, "cpu", cache)
    assert entry == {"fuse_s": mock.ANY, "fused_modules": modules, "unchanged": True}


def test_turns_are_unfused_for_eager_and_trace_nothing_again(monkeypatch, cache):
    def take_turns(workload, block, device, rounds):
        monkeypatch.setattr(program, "Program", mock.Mock(side_effect=AssertionError("traced again")))
        with block() as fused:
            workload.step()
        with overrides(device) as unfused:
            workload.step()
        return {"fused_ops": [measurements.FUSED_OPS & set(report.hits) for report in (fused, unfused)]}

    monkeypatch.setattr(measurements, "alternate", take_turns)
    assert measurements.fused_run("llama", "cpu", cache)["fused_ops"] == [{"fused_activation", "fused_norm"}, set()]


def test_liger_patches_its_own_turns_only(monkeypatch):
    llama = inspect.getmodule(LLAMA)
    rope, spies = llama.apply_rotary_pos_emb, []

    def apply(model):
        model.forward, llama.apply_rotary_pos_emb = spies[:] = mock.Mock(wraps=model.forward), mock.Mock(wraps=rope)

    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", SimpleNamespace(apply_liger_kernel_to_llama=apply))
    assert "error" not in measurements.liger_run("llama", "cpu")
    assert [spy.call_count for spy in spies] == [2, 2]  # of four steps, two are eager's
    assert llama.apply_rotary_pos_emb is rope


@pytest.mark.parametrize(
    ("function", "argument", "seconds", "reason"),
    [
        (float, "text", 60, "ValueError: could not convert"),
        (os._exit, 3, 60, "the process died with exit status 3"),
        (time.sleep, 600, 0.1, "stopped after 0.1 s"),
    ],
    ids=["exception", "crash", "hang"],
)
def test_failed_process_gives_its_reason(function, argument, seconds, reason):
    assert reason in in_fresh_process(function, argument, seconds=seconds)["error"]


def test_run_saves_every_model_and_goes_on_after_a_failure(tmp_path):
    results = Results.start("cpu", path=tmp_path / "results.json")
    assert not measure_models(results, ["missing", "instnorm"], seconds=120)
    failed, measured = Results.load(results.path).groups[MODEL_GROUP].values()
    assert {entry["error"] for entry in failed.values()} == {"KeyError: 'missing'"}
    assert measured.pop("fused")["unchanged"]
    assert set(measured) == {"native", "cold", "ours"}
    assert all("first_step_s" in entry and "error" not in entry for entry in measured.values())
    assert {"step_ms", "eager_step_ms", "trains"} <= set(measured["ours"])


def test_profile_lists_ops_and_shapes():
    text = profile.describe_model("instnorm", "cpu", shapes=True, top=1000)
    assert "|convolution_backward  " in text
    assert "|convolution_backward 2x4x8x8 2x3x8x8 4x3x3x3 " in text


def test_profile_of_a_fused_model_lists_the_fused_ops():
    text = profile.describe_model("llama", "cpu", top=1000, fuse=True)
    assert "Fused 4 modules" in text
    assert "fused_norm_backward " in text
