import sys
import textwrap
from unittest import mock

import pytest
import torch

from xpu_extension.__main__ import main
from xpu_extension._cli import run


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return "script.py"

    return write


@pytest.fixture
def run_here(tmp_path, monkeypatch, enable, device):
    """Runs the command in this process, and then its exit handler."""
    torch.empty(1, device=device)  # or the command would wait for a later test to start CUDA
    monkeypatch.chdir(tmp_path)
    for name, value in ("argv", sys.argv[:]), ("path", sys.path[:]), ("excepthook", sys.excepthook):
        monkeypatch.setattr(sys, name, value)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("LOCAL_RANK", raising=False)

    def command(*arguments):
        monkeypatch.setattr(run, "atexit", mock.Mock())
        try:
            return main(["run", *arguments])
        finally:
            for call in run.atexit.register.call_args_list:
                call.args[0]()
            sys.modules.pop("tried_folder", None)

    return command
