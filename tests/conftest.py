"""Chooses the device that the tests and benchmarks run on."""

import warnings

import pytest
import torch

import xpu_extension
from xpu_extension._backend import choose_backend
from xpu_extension._launchers.choice import choose_launcher

DEVICE = pytest.StashKey[torch.device]()


def pytest_addoption(parser):
    parser.addoption("--device", help="cpu (Triton's interpreter), cuda, ...; default: the accelerator, else cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an accelerator; skipped when the device is cpu")
    config.addinivalue_line("markers", "edge: a compact set of edge shapes, to run under compute-sanitizer")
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
    except Exception as error:
        raise pytest.UsageError(f"device {str(name)!r} is unusable: {error}") from error


def require_served(device):
    """Raise unless a Triton kernel runs on `device`: otherwise the tests would compare PyTorch with itself."""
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
    reporter.write_line(f"device: {device} ({name}), torch {torch.__version__}, {launcher} launcher")


def pytest_collection_modifyitems(config, items):
    if config.stash[DEVICE].type == "cpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.stash[DEVICE]
