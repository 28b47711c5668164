"""Other vendors' Triton drivers. Stubs have the shapes that those drivers' sources give them."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests import launchers
from tests.benchmark.cases import CASES as BENCHMARKS
from tests.plans import plans_of, variants_of
from tests.verify.base_op.loss.test_cross_entropy import EVERYTHING, entropy
from tests.verify.base_op.norm.test_group_norm import group
from tests.verify.base_op.softmax.test_softmax import LOG, PLAIN, softmax
from tests.verify.compare import Case, check, each
from tests.verify.inputs import Input
from xpu_extension._compat import triton_api, triton_jobs
from xpu_extension._runtime import backend, signature
from xpu_extension.ops.core.plan import Kind
from xpu_extension.ops.core.variant import kinds, leaves

INTEL = (
    GPUTarget("xpu", {"architecture": 13136561920, "has_fp64": True, "sub_group_sizes": [16, 32]}, 32),
    {"multiprocessor_count": 56, "max_shared_mem": 131072, "max_work_group_size": 512},
)
ASCEND = GPUTarget("npu", "Ascend910B2", 0), {"max_shared_mem": 1, "num_aicore": 24, "num_vectorcore": 48}
AMD = GPUTarget("hip", "gfx942", 64), {"multiprocessor_count": 304, "max_shared_mem": 65536}
BARE = GPUTarget("other", 1, 0), {"max_shared_mem": 1}


@contextlib.contextmanager
def driving(target, properties):
    """Gives the driver. Kernels compile to mocks, whose public launches are all `driver.public_launch`."""
    active = mock.Mock(get_current_target=lambda: target)
    active.utils.get_device_properties.return_value = properties
    active.utils.load_binary.return_value = "module", "function", 0, 0, 1024
    compiled = mock.MagicMock(metadata=SimpleNamespace(shared=1, target=target))
    compiled.__getitem__.side_effect = lambda grid: lambda *args: active.public_launch(grid, args)
    with (
        mock.patch.multiple(
            triton_api,
            driver=SimpleNamespace(active=active),
            device_limits=triton_api.device_limits.__wrapped__,
        ),
        mock.patch.object(triton_jobs, "_jobs", {}),
        mock.patch.object(triton, "compile", return_value=compiled),
        mock.patch.object(torch.accelerator, "device_index", contextlib.nullcontext),
        mock.patch.object(torch, "get_device_module"),
    ):
        yield active


def described(vendor):
    with driving(*vendor):
        return backend.describe_device.__wrapped__(torch.device("xpu", 0))


def addition():
    return variants_of(torch.add, (torch.empty(5000, device="meta"),) * 2)[0]


@pytest.mark.parametrize(
    ("vendor", "limits"),
    [
        (INTEL, (56, 32, 512, 2**31 - 1)),
        (ASCEND, (48, 32, 1024, 65535)),
        (AMD, (304, 64, 1024, 2**31 - 1)),
        (BARE, (1, 32, 1024, 2**31 - 1)),
    ],
    ids=["Intel", "Ascend", "AMD", "bare"],
)
def test_the_device_is_described(vendor, limits):
    device = described(vendor)
    assert (device.multiprocessors, device.warp_size, device.max_threads, device.max_programs) == limits


def test_a_target_that_cannot_be_hashed_is_compiled_for_once():
    variant = addition()
    with driving(*INTEL):
        for architecture in (1, 1, 2):
            triton_jobs.compile_variant(variant, GPUTarget("xpu", {"architecture": architecture}, 32))
        assert triton.compile.call_count == 2


@pytest.mark.parametrize("vendor", [INTEL, ASCEND], ids=["Intel", "Ascend"])
def test_an_unknown_driver_gets_the_public_launch_alone(vendor):
    variant = addition()
    words = list(range(100, 100 + len(kinds(variant))))
    with driving(*vendor) as driver:
        kernel = triton_api.load_kernel(variant, 0)
        kernel.launch(5, 1, 1, kernel.stream(0), *kernel.prefix, *words)
    assert not driver.utils.load_binary.called and not driver.launcher_cls.called
    ((grid, arguments),) = [call.args for call in driver.public_launch.call_args_list]
    passed = dict(leaves(arguments))
    assert grid == (5, 1, 1) and list(passed) == [path for path, _ in leaves(variant.parameters)]
    assert [passed[path] for path, item in leaves(variant.parameters) if isinstance(item, Kind)] == words


@pytest.mark.parametrize("error", [TypeError, ValueError, RuntimeError])
@pytest.mark.parametrize("step", ["utils.load_binary", "launcher_cls", "launcher_cls.return_value"])
def test_a_private_interface_that_refuses_leads_to_the_public_launch(step, error):
    variant = addition()
    with driving(*AMD) as driver:
        assert triton_api.load_kernel(variant, 0).launch is driver.launcher_cls.return_value
        driver.configure_mock(**{f"{step}.side_effect": error})
        kernel = triton_api.load_kernel(variant, 0)
        kernel.launch(5, 1, 1, kernel.stream(0), *kernel.prefix, *range(len(kinds(variant))))
    assert driver.public_launch.call_count == 1


@pytest.mark.parametrize("vendor", [ASCEND, BARE], ids=["Ascend", "bare"])
def test_benchmarks_fit_the_grid(vendor):
    device = described(vendor)
    for case in BENCHMARKS:
        plans = plans_of(case.ours, case.make("meta"), device)
        assert all(1 <= launch.grid[0] <= device.max_programs for plan in plans for launch in plan.launches), case.name


@pytest.fixture
def short_grid(device, monkeypatch):
    """At most 8 programs, so that small tensors meet the limit."""
    describe = signature.describe_device
    monkeypatch.setattr(
        signature, "describe_device", lambda place: dataclasses.replace(describe(place), max_programs=8)
    )
    with launchers.using(launchers.new_launcher("python", device.type)):
        yield


@each(
    [
        Case("cat", ("cat",), lambda x, y: torch.cat([x, y], 1), (Input((9, 1001)), Input((9, 900)))),
        Case("layer norm", ("native_layer_norm",), lambda x: torch.layer_norm(x, (1024,)), (Input((37, 1024)),)),
        Case("odd layer norm", ("native_layer_norm",), lambda x: torch.layer_norm(x, (1501,)), (Input((37, 1501)),)),
        Case("group norm", ("native_group_norm",), lambda x: torch.group_norm(x, 7), (Input((3, 28, 16, 16)),)),
        softmax(PLAIN, "rows", (37, 1024)),
        softmax(LOG, "odd rows", (29, 1501)),
        softmax(PLAIN, "wide rows", (4, 16_501)),
        entropy("many classes", (4, 5001), **EVERYTHING),
        Case("wide norm", ("native_layer_norm",), lambda x: torch.layer_norm(x, (33_001,)), (Input((3, 33_001)),)),
        group("wide groups", (2, 6, 101, 103), 2),
    ]
)
@pytest.mark.usefixtures("short_grid")
def test_programs_take_more_each_to_fit_a_short_grid(case, device):
    check(case, device)


@pytest.mark.usefixtures("short_grid")
def test_what_cannot_fit_is_left_to_pytorch_and_counted(block, device):
    x = torch.randn(200_000, device=device)
    with block() as report:
        y = x + x
    assert report.fallbacks == {("add.Tensor", "too large for the device's grid"): 1}
    assert torch.equal(y, x + x)
