"""Chooses the device that the tests and benchmarks run on."""

import contextlib
import gc
import inspect
import os
import warnings

import pytest
import torch

import xpu_extension
from tests.verify import reference
from xpu_extension._launchers.choice import VARIABLE, choose_launcher
from xpu_extension._launchers.cpp_build import BuildError, load_launcher
from xpu_extension._runtime.backend import choose_backend, describe_device

DEVICE = pytest.StashKey[torch.device]()


def pytest_addoption(parser):
    parser.addoption("--device", help="cpu (Triton's interpreter), cuda, ...; default: the accelerator, else cpu")
    parser.addoption(
        "--reference-device",
        choices=["cpu"],
        help="compute the float64 reference there, and skip what needs fp64 on the device; default if it has none",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an accelerator; skipped when the device is cpu")
    config.addinivalue_line("markers", "edge: a compact set of edge shapes, to run under compute-sanitizer")
    config.addinivalue_line("markers", "quick: every op and each part of the library once, in under a minute")
    config.addinivalue_line("markers", "fp64: needs fp64 on the device; skipped when the reference is on the CPU")
    name = config.getoption("--device") or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    is_xdist_worker = hasattr(config, "workerinput")
    try:
        device = config.stash[DEVICE] = torch.device(name)
        if device.type != "cpu" and device.index is not None:
            torch.accelerator.set_device_index(device)
        if is_xdist_worker:
            torch.set_num_threads(1)
        else:
            require_served(device)
        has_fp64 = torch.float64 in describe_device(torch.empty(0, device=device).device).dtypes
    except Exception as error:
        raise pytest.UsageError(f"device {str(name)!r} is unusable: {error}") from error
    os.environ[reference.VARIABLE] = config.getoption("--reference-device") or ("" if has_fp64 else "cpu")


def require_served(device):
    """Raise unless a Triton kernel runs on `device`: otherwise the tests would compare PyTorch with itself."""
    if device.type == "cuda" and os.environ.get(VARIABLE) != "python":
        with contextlib.suppress(BuildError):
            load_launcher()  # or the launcher would change in the middle of the run
    x = torch.ones(8, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with xpu_extension.use_open_triton(device=device.type, strict=True) as report:
            x + x
    if not report.hits:
        raise RuntimeError(" ".join(["no Triton kernel ran.", *(str(warning.message) for warning in caught)]))


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session):
    # -q hides pytest_report_header, and a result means little without its device.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(session.config, "workerinput"):
        return
    device = session.config.stash[DEVICE]
    name = "Triton's interpreter" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    launcher = choose_launcher(choose_backend(device.type)).name
    note = ", float64 reference on the CPU" if reference.on_cpu() else ""
    reporter.write_line(f"device: {device} ({name}), torch {torch.__version__}, {launcher} launcher{note}")


def pytest_collection_modifyitems(config, items):
    if config.stash[DEVICE].type == "cpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if reference.on_cpu():
        for item in filter(needs_fp64, items):
            item.add_marker(pytest.mark.skip(reason=reference.SKIP_REASON))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the cases and libraries again


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings list their frozen objects as leaks


def needs_fp64(item):
    """As far as can be told before it runs. A case skips itself when it builds its arguments."""
    if hasattr(item, "callspec") and "device" in inspect.signature(item.function).parameters:
        return item.get_closest_marker("fp64") or reference.has_float64(item.callspec.params)
    return item.get_closest_marker("fp64")


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.stash[DEVICE]
