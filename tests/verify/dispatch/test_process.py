"""What the library does to a process, and what it does in one that lacks something."""

import py_compile
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.verify.fresh_process import ROOT, run_in_fresh_process

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": None}


def test_neither_importing_nor_a_finished_block_leaves_a_trace(device):
    def script(device):
        import os

        import torch

        def state(used=True):
            names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
            if device == "cpu" and used:
                # PyTorch has no CPU kernel for it, and a graph built in a block may run its backward later.
                names.remove("aten::_fused_rms_norm_backward")
            return {name: torch._C._dispatch_dump(name) for name in names}, dict(os.environ), torch.get_default_dtype()

        before = state(used=False)
        import xpu_extension

        assert xpu_extension.registered_ops()
        assert not xpu_extension.is_enabled()
        assert not torch.cuda.is_initialized()
        assert state(used=False) == before

        def step():
            torch.nn.functional.layer_norm(x + 1, (8,)).sum().backward()

        x = torch.ones(4, 8, device=device, requires_grad=True)
        step()  # PyTorch registers some kernels of its own on first use
        before, *_ = state()
        with xpu_extension.use_open_triton(device=device) as report:
            step()
            with xpu_extension.use_open_triton(device=device, include=["sum"]):
                step()
            assert state()[0] != before
        assert report.hits["native_layer_norm_backward"] == 1
        assert state()[0] == before

        report = xpu_extension.enable(device=device)
        step()
        xpu_extension.disable()
        assert report.hits["native_layer_norm_backward"] == 1
        assert state()[0] == before

    assert run_in_fresh_process(script, device.type) == ""


def test_with_no_gpu_it_interprets_within_limits_and_warns_once():
    def script():
        import warnings

        import torch
        import triton  # noqa: F401  (too late now for TRITON_INTERPRET)

        from xpu_extension import use_open_triton
        from xpu_extension._runtime import budget

        def attempt(x, **options):
            with use_open_triton(strict=True, **options) as report:
                results = [x + x for _ in range(3)]
            assert all(torch.equal(result, 2 * x) for result in results)
            return report.hits["add"], {reason for _, reason in report.fallbacks}

        small, largest, too_large = torch.ones(8), torch.ones(2**18), torch.ones(2**18 + 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert attempt(too_large, device="cpu") == (3, set())
            assert not caught, caught[0]

            budget.BLOCK_SECONDS = budget.PROCESS_SECONDS = 1e9
            assert attempt(largest) == (3, set())
            assert attempt(too_large) == (0, {"too large for the interpreter"})

            budget.BLOCK_SECONDS = 1e-9
            for _ in range(2):
                assert attempt(small) == (1, {"interpreter time budget spent"})

            budget.BLOCK_SECONDS, budget.PROCESS_SECONDS = 1e9, 1e-9
            assert attempt(small) == (0, {"interpreter time budget spent"})
            assert attempt(small, device="cpu") == (3, set())
        assert [warning.category for warning in caught] == [RuntimeWarning], [str(w.message) for w in caught]
        assert "interpreter" in str(caught[0].message)

    assert run_in_fresh_process(script, **NO_GPU) == ""


def runs_natively_after_one_warning(device, cause, hidden_modules=()):
    import sys
    import warnings

    sys.modules.update(dict.fromkeys(hidden_modules))
    from tests.verify import workload
    from xpu_extension import use_open_triton

    args = workload.make_args(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with use_open_triton() as report:
                results = workload.run(*args)
            assert not report.hits
            workload.assert_right(results, args)
    assert [warning.category for warning in caught] == [RuntimeWarning], [str(w.message) for w in caught]
    assert cause in str(caught[0].message).lower(), caught[0]


def test_without_triton(device):
    assert run_in_fresh_process(runs_natively_after_one_warning, device.type, "triton", ["triton"]) == ""


def test_as_bytecode_alone(device, tmp_path):
    def script(device, folder):
        import sys
        import warnings

        import pytest
        import torch

        sys.path.insert(0, folder)
        import xpu_extension
        from xpu_extension.__main__ import main

        assert xpu_extension.__file__.endswith(".pyc") and "layer_norm" in xpu_extension.registered_ops()
        x = torch.randn(2, 8, device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gated = xpu_extension.norm_multiply_dropout(x, x, None, None)
            for _ in range(2):
                with xpu_extension.use_open_triton(device=device) as report:
                    torch.testing.assert_close(gated, torch.nn.functional.layer_norm(x, (8,)) * x)
                assert not report.hits
        assert len(caught) == 1 and "no .py source files" in str(caught[0].message)
        with pytest.raises(xpu_extension.StrictError, match=r"no \.py source files"):
            xpu_extension.enable(device=device, strict=True)
        main(["info"])

    shutil.copytree(ROOT / "xpu_extension", tmp_path / "xpu_extension", ignore=shutil.ignore_patterns("__pycache__"))
    for source in list(tmp_path.rglob("*.py")):
        py_compile.compile(source, f"{source}c", doraise=True)
        source.unlink()
    text = run_in_fresh_process(script, device.type, str(tmp_path))
    assert "Ship the package with its .py files" in text and "Triton cannot be imported" not in text


@pytest.mark.gpu
def test_without_a_c_compiler(device, tmp_path):
    # Triton also looks for system tools such as ldconfig and file, so hide the compilers alone.
    tools = tmp_path / "bin"
    tools.mkdir()
    for tool in filter(None, map(shutil.which, ("file", "ldconfig", "uname"))):
        (tools / Path(tool).name).symlink_to(tool)
    environment = {"PATH": tools, "CC": None, "TRITON_CACHE_DIR": tmp_path / "cache"}
    assert run_in_fresh_process(runs_natively_after_one_warning, device.type, "compiler", **environment) == ""


def adds(device, cache_works):
    import warnings

    import torch

    from xpu_extension import use_open_triton

    x = torch.ones(8, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        with use_open_triton(strict=cache_works) as report:
            results = [(x + x).tolist() for _ in range(2)]
    assert results == [[2.0] * 8] * 2
    served = report.hits["add"] == 2
    assert served or not cache_works
    assert len(caught) == (0 if served else 1), [str(warning.message) for warning in caught]


@pytest.mark.gpu
def test_eight_processes_share_a_cold_cache(device, tmp_path):
    def start(_):
        return run_in_fresh_process(adds, device.type, True, TRITON_CACHE_DIR=tmp_path)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(start, range(8))) == [""] * 8


@pytest.mark.gpu
def test_with_a_cache_that_cannot_be_written(device, tmp_path):
    # No user can make a directory under a file, whereas root ignores permissions.
    (tmp_path / "file").touch()
    assert run_in_fresh_process(adds, device.type, False, TRITON_CACHE_DIR=tmp_path / "file" / "cache") == ""
