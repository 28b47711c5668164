"""What happens when Triton cannot build or launch a kernel in the usual way."""

import errno
from unittest import mock

import pytest

from tests.verify.fresh_process import run_in_fresh_process
from xpu_extension._compat import triton_compiler, triton_jobs


def wrapped(cause):
    error = RuntimeError("at 3:4")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (RuntimeError("out of registers"), 1),
        (OSError(errno.ENOSPC, "No space left on device"), 2),
        (MemoryError(), 2),
        (wrapped(OSError(errno.EMFILE, "Too many open files")), 2),
    ],
    ids=["lasting", "full disk", "no memory", "wrapped"],
)
def test_only_a_lasting_failure_to_compile_is_remembered(error, attempts):
    variant, compile_ = mock.Mock(kernel=wrapped), mock.Mock(side_effect=error)
    with mock.patch.object(triton_compiler, "run_compiler", compile_), mock.patch.object(triton_jobs, "_jobs", {}):
        for _ in range(2):
            with pytest.raises(type(error)):
                triton_jobs.compile_variant(variant, "target")
    assert compile_.call_count == attempts


def test_a_kernel_that_fails_to_build_warns_once_and_falls_back(device):
    def script(device):
        import warnings
        from unittest import mock

        import pytest
        import torch

        from xpu_extension import StrictError, use_open_triton

        # The interpreter compiles nothing, so there the step that prepares a launch fails instead.
        builder = "xpu_extension._launchers.kernels.schedule" if device == "cpu" else "triton.compile"
        inputs = [torch.ones(size, device=device) for size in (8, 8, 9)]
        with mock.patch(builder, side_effect=RuntimeError("out of registers")):
            with warnings.catch_warnings(record=True) as caught, use_open_triton(device=device) as report:
                warnings.simplefilter("always", RuntimeWarning)
                results = [x + x for x in inputs]
            with pytest.raises(StrictError, match="out of registers"), use_open_triton(device=device, strict=True):
                inputs[0] + inputs[0]
        assert all(torch.equal(result, 2 * x) for result, x in zip(results, inputs, strict=True))
        assert (report.hits, report.fallbacks) == ({}, {("add.Tensor", "kernel failed to build"): 3})
        assert [warning.category for warning in caught] == [RuntimeWarning], [str(w.message) for w in caught]
        assert "out of registers" in str(caught[0].message)

    assert run_in_fresh_process(script, device.type) == ""


@pytest.mark.gpu
def test_a_changed_private_launcher_falls_back_to_the_public_launch(device):
    def script(device):
        import sys

        import torch
        from triton.runtime import driver

        from tests.verify import workload
        from xpu_extension import use_open_triton
        from xpu_extension._launchers import cuda_driver

        def only_triton_knows_the_signature(*args):
            if not sys._getframe(1).f_globals["__name__"].startswith("triton."):
                raise TypeError("missing 1 required positional argument")
            return launcher_class(*args)

        cuda_driver.direct_launch = None
        launcher_class, driver.active.launcher_cls = driver.active.launcher_cls, only_triton_knows_the_signature
        torch.manual_seed(0)
        args = workload.make_args(device)
        with use_open_triton(strict=True) as report:
            results = workload.run(*args)
        assert report.hits == workload.HITS
        workload.assert_right(results, args)

    assert run_in_fresh_process(script, device.type, XPU_EXTENSION_LAUNCHER="python") == ""
