"""Building the C++ launcher, and how that can go wrong. A script that copies it stands in for the compiler."""

import functools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.launchers import built_launcher, wait_for
from tests.verify.fresh_process import ROOT, run_in_fresh_process
from xpu_extension import StrictError
from xpu_extension._base import errors as _problems
from xpu_extension._launchers import choice, cpp_build
from xpu_extension._runtime.backend import Backend

BUILD = [sys.executable, "-m", "xpu_extension", "build"]
TIMEOUT_SECONDS = 200


class Compiler:
    """Writes half of its output, waits until `finish` is called, and then writes the rest."""

    def __init__(self, folder):
        self.log, self.go, self.path = folder / "log", folder / "go", folder / "compiler"
        self.path.write_text(
            "#!/bin/sh\n"
            "for out; do :; done\n"
            f'head -c 9999 "$BUILT" > "$out"; echo "$@" >> "{self.log}"\n'
            f'for _ in $(seq {10 * TIMEOUT_SECONDS}); do [ -e "{self.go}" ] && break; sleep 0.1; done\n'
            'cat "$BUILT" > "$out"\n'
        )
        self.path.chmod(0o755)

    def runs(self):
        return len(self.log.read_text().splitlines()) if self.log.exists() else 0

    def wait_for_start(self):
        wait_for(self.runs)

    def finish(self):
        self.go.touch()


@pytest.fixture
def compiler(tmp_path, monkeypatch, block):
    with block():
        pass  # this process gets its own launcher from the real compiler
    monkeypatch.setenv("BUILT", built_launcher().__file__)
    compiler = Compiler(tmp_path)
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("XPU_EXTENSION_CACHE_DIR", str(tmp_path / "cache"))
    yield compiler
    compiler.finish()


@pytest.fixture
def gpu(monkeypatch):
    """An NVIDIA back end, for which no launcher has been chosen."""
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.setattr("xpu_extension._compat.triton_api.driven_target", lambda: "cuda")
    monkeypatch.setattr("xpu_extension._launchers.cuda_driver.shared_driver", mock.Mock())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(choice, "background_build", functools.cache(choice.background_build.__wrapped__))
    monkeypatch.setattr(_problems, "_warned", {})
    return Backend("cuda", "CUDA", interpreted=False)


def start_build(**options):
    return subprocess.Popen(BUILD, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def test_concurrent_first_uses_build_once_and_print_nothing_off_a_terminal(compiler):
    builds = [start_build() for _ in range(3)]
    compiler.wait_for_start()
    compiler.finish()
    outputs = [build.communicate(timeout=TIMEOUT_SECONDS) for build in builds]
    assert [build.returncode for build in builds] == [0] * 3
    assert {out.strip() for out, _ in outputs} == {str(cpp_build.library_path())}
    assert [errors for _, errors in outputs] == [""] * 3
    assert compiler.runs() == 1


def test_a_killed_build_leaves_nothing_in_the_way(compiler):
    build = start_build(start_new_session=True)
    compiler.wait_for_start()
    os.killpg(build.pid, signal.SIGKILL)
    build.communicate()
    assert not cpp_build.library_path().exists()
    compiler.finish()
    assert cpp_build.load_launcher().MAX_OUTCOMES
    assert compiler.runs() == 2


DAMAGE = {
    "empty": lambda whole: b"",
    "text": lambda whole: b"not a library",
    "halved": lambda whole: whole[: len(whole) // 2],
    "a byte short": lambda whole: whole[:-1],
    "a hole": lambda whole: whole[:8192] + bytes(65536) + whole[8192 + 65536 :],
    "one bit": lambda whole: whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_built_again(damage, compiler):
    cpp_build.cache_folder().mkdir()
    cpp_build.library_path().write_bytes(DAMAGE[damage](Path(os.environ["BUILT"]).read_bytes()))
    assert not cpp_build.is_whole(cpp_build.library_path())
    compiler.finish()
    for _ in range(2):
        assert cpp_build.load_launcher().MAX_OUTCOMES
    assert compiler.runs() == 1


def test_a_damaged_library_that_cannot_be_built_again_is_not_loaded(compiler, monkeypatch):
    cpp_build.cache_folder().mkdir()
    cpp_build.library_path().write_bytes(DAMAGE["halved"](Path(os.environ["BUILT"]).read_bytes()))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(cpp_build.BuildError, match="not found"):
        cpp_build.load_launcher()


def test_pytorch_says_where_its_headers_and_libraries_are(compiler, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.include_paths", lambda: ["/conda/include", "/conda/include/api"])
    monkeypatch.setattr("torch.utils.cpp_extension.library_paths", lambda: ["/conda/lib"])
    compiler.finish()
    cpp_build.load_launcher()
    assert {"-I/conda/include", "-I/conda/include/api", "-L/conda/lib"} <= set(compiler.log.read_text().split())


def test_a_build_needs_no_setuptools(compiler, monkeypatch):
    monkeypatch.delattr(torch.utils, "cpp_extension", raising=False)
    monkeypatch.delitem(sys.modules, "torch.utils.cpp_extension", raising=False)
    monkeypatch.setitem(sys.modules, "setuptools", None)
    compiler.finish()
    cpp_build.load_launcher()
    assert f"-I{Path(torch.__file__).parent / 'include'}" in compiler.log.read_text()


def test_other_threads_run_during_a_build(compiler, block, x):
    builder = threading.Thread(target=cpp_build.load_launcher)
    builder.start()
    compiler.wait_for_start()
    with block() as report:
        x + x
    assert report.hits["add"] == 1 and builder.is_alive()
    compiler.finish()
    builder.join()


def test_a_stand_in_serves_until_the_build_has_ended(compiler, gpu, monkeypatch):
    monkeypatch.setattr("xpu_extension._launchers.cpp.CppLauncher", lambda backend, module, driver: module)
    assert choice.choose_launcher(gpu) is choice.stand_in(gpu)
    compiler.wait_for_start()
    assert choice.choose_launcher(gpu, strict=True) is choice.stand_in(gpu)
    compiler.finish()
    wait_for(lambda: choice.choose_launcher(gpu) is not choice.stand_in(gpu))
    assert choice.choose_launcher(gpu).MAX_OUTCOMES and compiler.runs() == 1


def test_a_build_outlives_a_short_script_which_does_not_wait(compiler):
    def script():
        from xpu_extension._launchers.cpp_build import BackgroundBuild

        assert BackgroundBuild().is_running()

    assert run_in_fresh_process(script) == ""
    compiler.wait_for_start()
    assert not cpp_build.library_path().exists()
    compiler.finish()
    wait_for(lambda: cpp_build.is_whole(cpp_build.library_path()))


@pytest.mark.gpu
def test_a_running_program_changes_launcher_and_keeps_its_bits(compiler, device):
    def script(device, go):
        from pathlib import Path

        import torch

        from tests.launchers import wait_for
        from tests.verify import workload
        from xpu_extension import enable, use_open_triton
        from xpu_extension._dispatch import registration

        def results():
            torch.manual_seed(0)
            return workload.run(*workload.make_args(device)), a @ b

        def has_changed():
            again = results()
            with use_open_triton(False):
                torch.testing.assert_close(again, first, rtol=0, atol=0)
            return served.launcher.name == "cpp"

        a, b = torch.randn(8192, 1001, device=device).bfloat16(), torch.randn(1001, 4096, device=device).bfloat16()
        report = enable(strict=True)
        (served,) = registration._registrations.values()
        first, once = results(), report.hits.copy()
        assert served.launcher.name == "python" and once["mm"] == 1
        Path(go).touch()
        wait_for(has_changed)
        before = report.hits.copy()
        assert has_changed() and report.hits - before == once

    assert run_in_fresh_process(script, device.type, str(compiler.go), **{choice.VARIABLE: None}) == ""


def test_a_cached_library_needs_no_compiler(monkeypatch):
    built_launcher()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cpp_build, "_torch_folders", None)  # nor the slow import behind this
    assert cpp_build.load_launcher().MAX_OUTCOMES


def test_the_cache_is_keyed_on_source_torch_and_python(tmp_path):
    paths = {cpp_build.library_path()}
    (tmp_path / "launcher.cpp").write_text("// changed")
    for patch in (
        mock.patch.object(cpp_build, "SOURCES", tmp_path),
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.99.0")),
        mock.patch("sysconfig.get_config_var", return_value=".cpython-399.so"),
    ):
        with patch:
            paths.add(cpp_build.library_path())
    assert len(paths) == 4


@pytest.mark.parametrize(
    ("target", "variables", "cause"),
    [
        ("cuda", {"CXX": "no-such-compiler"}, "no-such-compiler.* was not found"),
        ("cuda", {"CXX": "false"}, "compiler failed"),
        ("cuda", {"XPU_EXTENSION_CACHE_DIR": os.devnull}, "cannot be written"),
        ("hip", {}, "NVIDIA GPUs only.*hip"),
    ],
)
def test_without_it_the_python_launcher_serves_after_one_warning(target, variables, cause, gpu, tmp_path, monkeypatch):
    for name, value in {"XPU_EXTENSION_CACHE_DIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("xpu_extension._compat.triton_api.driven_target", lambda: target)
    if build := choice.background_build():
        wait_for(lambda: not build.is_running())
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert [choice.choose_launcher(gpu).name for _ in range(2)] == ["python"] * 2
    assert len(caught) == 1
    monkeypatch.setenv(choice.VARIABLE, "cpp")
    with pytest.raises(StrictError, match=cause):
        choice.choose_launcher(gpu, strict=True)


def test_the_variable_forces_the_choice(monkeypatch):
    gpu = Backend("cuda", "CUDA", interpreted=False)
    monkeypatch.setattr(choice, "_cpp_launcher", lambda backend: mock.sentinel.cpp)
    monkeypatch.setenv(choice.VARIABLE, "python")
    assert choice.choose_launcher(gpu).name == "python"
    monkeypatch.setenv(choice.VARIABLE, "cpp")
    assert choice.choose_launcher(gpu) is mock.sentinel.cpp
    monkeypatch.setenv(choice.VARIABLE, "c++")
    with pytest.raises(ValueError, match="'python' or 'cpp'"):
        choice.choose_launcher(gpu)


@pytest.mark.gpu
def test_a_program_without_a_cpp_compiler_is_served(device, tmp_path):
    def script(device):
        import pytest
        import torch

        from xpu_extension import use_open_triton

        x = torch.ones(8, device=device)
        with pytest.warns(RuntimeWarning, match="not found") as caught, use_open_triton(strict=True) as report:
            assert (x + x).tolist() == [2.0] * 8
        assert len(caught) == report.hits["add"] == 1

    environment = {"CXX": "no-such-compiler", "XPU_EXTENSION_CACHE_DIR": tmp_path, choice.VARIABLE: None}
    assert run_in_fresh_process(script, device.type, **environment) == ""
