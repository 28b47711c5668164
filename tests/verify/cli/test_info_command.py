"""`info` describes any machine, and builds nothing."""

import os
from unittest import mock

import pytest
import torch

from tests.verify.fresh_process import run_in_fresh_process
from xpu_extension.__main__ import main
from xpu_extension._cli import info
from xpu_extension._launchers.choice import VARIABLE
from xpu_extension._runtime.backend import Backend, Unavailable


@pytest.fixture
def printed(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XPU_EXTENSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv(VARIABLE, raising=False)

    def command(**variables):
        with mock.patch.dict(os.environ, variables):
            assert main(["info"]) == 0
        assert not (tmp_path / "cache").exists()
        return capsys.readouterr().out

    return command


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(info, "choose_backend", mock.Mock(return_value=Backend("cuda", "CUDA", interpreted=False)))
    monkeypatch.setattr("xpu_extension._compat.triton_api.driven_target", lambda: "cuda")


def test_it_lists_versions_folders_and_ops(printed, tmp_path):
    text = printed()
    for part in (
        torch.__version__,
        "Triton",
        "device",
        "launcher",
        str(tmp_path / "cache"),
        "kernel cache",
        "layer_norm",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"CXX": "false"}, "xpu-extension build"),
        ({"CXX": "no-such-compiler"}, "install g++ or set CXX"),
        ({VARIABLE: "python"}, f"Python, chosen by {VARIABLE}"),
        ({VARIABLE: "c++"}, f"Unset {VARIABLE}"),
        ({"XPU_EXTENSION_CACHE_DIR": os.devnull}, "set XPU_EXTENSION_CACHE_DIR to a writable folder"),
    ],
)
def test_it_says_what_the_launcher_needs(variables, advice, printed, nvidia):
    assert advice in printed(**variables)


def test_it_says_that_triton_needs_a_c_compiler(printed, nvidia):
    info.choose_backend.side_effect = Unavailable("Triton cannot drive the cuda device")
    text = printed(CC="no-such-compiler")
    assert "cannot drive" in text and "install gcc, or set CC" in text


def test_it_works_without_triton():
    def script():
        import sys

        sys.modules["triton"] = None
        from xpu_extension.__main__ import main

        assert main(["info"]) == 0

    text = run_in_fresh_process(script)
    assert "pip install triton" in text and "layer_norm" in text
