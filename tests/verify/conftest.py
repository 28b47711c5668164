import functools

import filelock
import pytest
import torch

import xpu_extension
from tests import launchers
from xpu_extension import extend
from xpu_extension.ops import OPS

pytest.register_assert_rewrite("tests.verify.compare")

# How the ids of the quick tests start, besides the cases that ops/test_cases.py picks. None may start a process.
QUICK = tuple(
    f"tests/verify/{start}"
    for start in [
        "ops/test_cases.py::test_every_",
        "ops/test_autograd.py::test_first_and_second_derivatives",
        "ops/test_op_table.py",
        "tools/test_dump.py::test_every_op_has_a_typical_call",  # the only way to cuDNN's overloads without a GPU
        "runtime/test_report.py",
        "dispatch/test_activation.py",
        "fusion/test_api.py",
        "fusion/test_copies.py",
        "fusion/test_spellings.py::test_channels_",
        "fusion/test_spellings.py::test_a_gated_mlp_",
        "stored/",
    ]
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        launcher = item.callspec.params.get("each_launcher") if hasattr(item, "callspec") else None
        if item.nodeid.startswith(QUICK) and launcher != "cpp":
            item.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True)
def seed():
    """Give every test the same random inputs, whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def release_gpu_memory(device):
    """Parallel workers share one GPU, so none may sit on the memory of its largest test."""
    yield
    if device.type != "cpu" and torch.accelerator.memory_reserved() > 2**28:
        torch.accelerator.empty_cache()


@pytest.fixture(params=launchers.NAMES)
def each_launcher(request, device):
    """Run the test under each launcher, whichever one the rest of the suite has."""
    with launchers.using(launchers.shared_launcher(request.param, device.type)):
        yield


@pytest.fixture
def block(device):
    """`use_open_triton` for the device under test."""
    return functools.partial(xpu_extension.use_open_triton, device=device.type)


@pytest.fixture
def enable(device):
    """`enable` for the device under test, undone afterwards."""
    yield functools.partial(xpu_extension.enable, device=device.type)
    xpu_extension.disable()


@pytest.fixture
def x(device):
    return torch.ones(4, 8, device=device)


@pytest.fixture
def registry():
    """Undoes what the test registers."""
    yield
    for op in list(OPS.values()):
        if op.registered_by:
            extend.unregister(op.overload)


@pytest.fixture
def one_huge_test_at_a_time(tmp_path_factory, device):
    if torch.get_device_module(device).get_device_properties(device).total_memory < 22 * 2**30:
        pytest.skip("needs a GPU with 22 GiB")
    # Parallel workers' temporary directories share a parent.
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        yield
        torch.accelerator.empty_cache()


def pytest_collectstart():
    """Tables of cases draw their weights on import."""
    torch.manual_seed(0)
