"""Long work shows progress on a terminal, and nowhere else."""

import contextlib
import os
import sys
from unittest import mock

import pytest
import torch

import xpu_extension
from xpu_extension._base.progress import status
from xpu_extension._compat import triton_compiler, triton_jobs
from xpu_extension._launchers import cpp_build

ERASE = "\r\x1b[K"


@pytest.fixture
def on_terminal(monkeypatch):
    """Calls a function with a terminal as stderr, and returns what it wrote."""
    monkeypatch.setenv("TERM", "xterm")

    def call(function):
        screen, terminal = os.openpty()
        with open(terminal, "w") as stream, contextlib.redirect_stderr(stream):
            function()
        written = b""
        with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while piece := reader.read(4096):
                written += piece
        return written.decode()

    return call


def work():
    with status("working") as show:
        show("1 of 2 " + "x" * 200)


def test_the_line_fits_and_is_erased(on_terminal):
    text = on_terminal(work)
    assert "working, 1 of 2" in text and text.endswith(ERASE) and "\n" not in text and "x" * 80 not in text


def test_nothing_is_printed_elsewhere(on_terminal, capfd, monkeypatch):
    work()
    with mock.patch.object(sys, "stderr", None):
        work()
    monkeypatch.setenv("TERM", "dumb")
    assert on_terminal(work) == "" and capfd.readouterr() == ("", "")


def test_the_build_shows_progress_and_erases_it_on_failure(on_terminal, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "sh -c 'echo error: first; sleep 1.2; exit 3'")
    monkeypatch.setenv("XPU_EXTENSION_CACHE_DIR", str(tmp_path))

    def build():
        with pytest.raises(cpp_build.BuildError, match="status 3: error: first"):
            cpp_build.load_launcher()

    text = on_terminal(build)
    assert "building the C++ launcher" in text and text.endswith(ERASE)


@pytest.mark.parametrize("seconds", [0.0, triton_jobs.QUIET_SECONDS])
def test_compiling_shows_progress_once_it_has_taken_long(seconds, on_terminal):
    variant = mock.Mock(kernel=work)
    with (
        mock.patch.object(triton_compiler, "run_compiler"),
        mock.patch.multiple(triton_jobs, _jobs={}, _waited_seconds=seconds),
    ):
        text = on_terminal(lambda: triton_jobs.compile_variant(variant, "target"))
    assert ("compiling kernel 1, work" in text) == bool(seconds)


def test_a_capture_shows_progress(on_terminal):
    with xpu_extension.use_open_triton(False):
        text = on_terminal(lambda: xpu_extension.compile(torch.nn.Softsign())(torch.ones(2)))
    assert "capturing Softsign.forward" in text and text.endswith(ERASE)
