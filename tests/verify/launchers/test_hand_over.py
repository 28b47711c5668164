"""The C++ launcher takes over from its stand-in while blocks are open."""

import functools
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import xpu_extension
from tests import launchers
from xpu_extension._custom_ops.norms import row_norm
from xpu_extension._dispatch import registration
from xpu_extension._launchers import choice


@pytest.fixture
def build(device, monkeypatch):
    """It runs until `end` is called. `launcher` tells which one is installed."""
    successor = launchers.shared_launcher("cpp", device.type)
    build = mock.Mock(
        successor=successor, launcher=lambda: registration._registrations[successor.backend].launcher.name
    )
    build.end = lambda: build.is_running.configure_mock(return_value=False)
    monkeypatch.setattr(choice, "background_build", lambda: build)
    monkeypatch.setattr(choice, "stand_in", functools.cache(choice.stand_in.__wrapped__))
    monkeypatch.setattr(
        registration,
        "choose_launcher",
        lambda backend, strict: choice.stand_in(backend) if build.is_running() else build.successor,
    )
    launchers.unregister()
    yield build
    xpu_extension.disable()
    launchers.unregister()


def step(x):
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(F.layer_norm(x * 2, x.shape[1:]), torch.zeros_like(x[:, 0], dtype=torch.int64))
    return loss, *torch.autograd.grad(loss, x), torch.complex(x, x).detach() + 2


def test_bits_and_counts_are_the_same_on_both_sides(build, block, device):
    x = torch.randn(4, 8, device=device)
    with block() as outer, block() as inner:
        before, hits, fallbacks = step(x), inner.hits.copy(), inner.fallbacks.copy()
        assert build.launcher() == "python" and hits["cross_entropy_backward"] == 1 and fallbacks
        build.end()
        during = step(x)
        assert build.launcher() == "cpp"
        with mock.patch("xpu_extension._launchers.python.current", side_effect=AssertionError):
            after = step(x)
    torch.testing.assert_close((during, after), (before, before), rtol=0, atol=0)
    assert (inner.hits, inner.fallbacks) == (hits + hits + hits, fallbacks + fallbacks + fallbacks)
    assert not outer.hits


def test_options_and_the_default_carry_over(build, block, enable, x):
    default, numbers = enable(exclude="mul"), x.to(torch.complex64)
    with block(strict=True):
        build.end()
        x + x
        assert build.launcher() == "cpp"
        with pytest.raises(xpu_extension.StrictError):
            numbers + numbers
    x * x + x
    assert default.hits == {"add.Tensor": 1}


def test_entering_a_block_hands_over_too(build, block, x):
    with block() as outer:
        build.end()
        with block():
            assert build.launcher() == "cpp"
        x + x
    assert outer.hits["add"] == 1


def test_the_stand_in_stays_if_the_build_fails(build, block, x, device):
    build.successor = launchers.shared_launcher("python", device.type)
    with block() as report:
        build.end()
        x + x + x
        assert build.launcher() == "python"
    assert report.hits["add"] == 2


def test_a_checkpoint_is_recomputed_after_it(build, block, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 8), (8,)))

    def gradients(between):
        y = checkpoint(lambda: row_norm(x, weight, None, 1e-5, x.dtype, 1, False, False).sin(), use_reentrant=False)
        between()
        return torch.autograd.grad(y.sum(), (x, weight))

    with block(strict=True):
        torch.testing.assert_close(gradients(lambda: None), gradients(build.end), rtol=0, atol=0)
        assert build.launcher() == "cpp"


def test_other_threads_go_on_and_no_call_is_lost(build, enable, x):
    report, stop, calls = enable(), threading.Event(), []

    def work():
        while not stop.is_set():
            calls.append((x + x).tolist() == [[2.0] * 8] * 4)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        launchers.wait_for(lambda: len(calls) > 20)
        build.end()
        launchers.wait_for(lambda: build.launcher() == "cpp")
        enough = len(calls) + 20
        launchers.wait_for(lambda: len(calls) > enough)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert all(calls) and report.hits["add"] == len(calls)
