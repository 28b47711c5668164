"""Each recipe in examples/, at its tiny size, with its line of ours and without it."""

import os
import runpy
import sys
from unittest import mock

import pytest
import torch

import xpu_extension
from tests.verify.fresh_process import ROOT

STEPS = 2

# name: (its libraries, the variable that holds its result, the compiled graphs that a step runs)
COMPILED = {
    "trainer_peft": (["accelerate", "peft"], "loss", 2),
    "lightning_module": (["lightning"], "loss", 2),
    "diffusers_pipeline": (["diffusers"], "images", 1),
    "generate": ([], "tokens", 1),
}


@pytest.fixture
def run(device, monkeypatch, tmp_path, capsys):
    """Runs a recipe in this process, gives its variables, and takes back what its libraries leave behind."""
    if device.type != ("cuda" if torch.cuda.is_available() else "cpu"):
        pytest.skip("the recipes choose another device")
    pytest.importorskip("tests.model_libraries")
    state = pytest.importorskip("accelerate").state.AcceleratorState
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # its thread would keep the overrides installed
    monkeypatch.chdir(tmp_path)

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, "--tiny", "--steps", str(STEPS), *words])
        state._reset_state(reset_partial_state=True)
        variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert len(variables["seconds"]) == STEPS and "median step" in capsys.readouterr().out
        return variables

    with mock.patch.dict(os.environ):
        yield run
    state._reset_state(reset_partial_state=True)
    torch.compiler.reset()


def assert_agree(ours, plain, device):
    """On a GPU the recipes run in half precision, where a near tie may give another token."""
    ours, plain = torch.as_tensor(ours), torch.as_tensor(plain)
    assert ours.shape == plain.shape
    if device.type == "cpu" or ours.is_floating_point():
        tolerance = 1e-4 if device.type == "cpu" else 3e-2
        torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", COMPILED)
def test_a_recipe_that_compiles(name, run, block, device):
    libraries, result, graphs = COMPILED[name]
    for library in libraries:
        pytest.importorskip(library)
    if name == "trainer_peft" and device.type != "cpu" and torch.accelerator.device_count() > 1:
        pytest.skip("with several GPUs, Trainer runs replicas, which are not compiled")
    with block(include="cross_entropy") as report:  # it only counts the graphs
        plain = run(name, "--plain")[result]
    assert not report.hits["compiled_graph"]
    with block(strict=True) as report:
        ours = run(name)[result]
    assert report.hits["fused_group"] >= report.hits["compiled_graph"] == graphs * STEPS
    assert_agree(ours, plain, device)


def test_the_recipe_that_enables(run, enable, device, monkeypatch):
    reports = []
    monkeypatch.setattr(xpu_extension, "enable", lambda: reports.append(enable(strict=True)))
    plain = run("torchvision_loop", "--plain")["loss"]
    ours = run("torchvision_loop")["loss"]
    (report,) = reports
    assert report.hits["cross_entropy"] == STEPS and report.hits["batch_norm"] and report.hits["threshold_backward"]
    assert_agree(ours, plain, device)
