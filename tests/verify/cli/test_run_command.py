"""`run`: a program behaves as under plain Python, and its calls are served."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy
import pytest
import torch

from tests.verify.fresh_process import HANG_SECONDS, ROOT
from xpu_extension import Report
from xpu_extension._cli import children, process
from xpu_extension._cli import script as _program

RUN = ["-m", "xpu_extension", "run"]
DESCRIBE = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(vars(sys.modules["__main__"]) is globals())
"""


def python(folder, *arguments, stdin=""):
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": search_path}, "timeout": HANG_SECONDS}
    return subprocess.run([sys.executable, *arguments], input=stdin, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "program", [["tried_folder/tool.py"], ["link.py"], ["tried_folder"], ["-m", "tried_folder.tool"]], ids=" ".join
)
def test_a_program_sees_what_it_sees_under_python(program, run_here, tmp_path, device, capsys):
    (tmp_path / "tried_folder").mkdir()
    for name in "tool.py", "__main__.py":
        (tmp_path / "tried_folder" / name).write_text(DESCRIBE)
    (tmp_path / "link.py").symlink_to("tried_folder/tool.py")
    words = [*program, "--strict", "-m", "--", "-h", "--in", "", "two words", "--device=none"]
    assert run_here("--device", device.type, "--quiet", *words) == 0
    assert capsys.readouterr() == (python(tmp_path, *words).stdout, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["absent.py"], "can't open file 'absent.py': No such file"),
        (["--include", "add,layernrom", "script.py"], "Nearest: layer_norm"),
        (["--device", "gpu", "script.py"], "device must be"),
        (["--include", "add,", "layernrom", "script.py"], "Nearest: layer_norm"),
        (["--fuse", "--compile", "script.py"], "not allowed with argument --fuse"),
        (["--compare", "--check", "script.py"], "Use one at a time"),
        (["--report", "absent/report.json", "script.py"], "there is no folder"),
        (["--report", ".", "script.py"], "is a folder"),
        (["--report", "script.py", "script.py"], "would overwrite 'script.py'"),
        (["--stric", "script.py"], "unrecognized arguments: --stric"),
    ],
)
def test_bad_input_stops_before_the_program(arguments, message, run_here, script, capsys):
    script("print('ran')")
    with pytest.raises(SystemExit) as stop:
        run_here(*arguments)
    out, errors = capsys.readouterr()
    assert stop.value.code == 2 and message in errors and not out and "total" not in errors


@pytest.mark.parametrize(
    "words",
    [
        ["ADD, torch.sum"],
        ["aten::add,", "sum"],
        ["add", ",", "sum", "--strict"],
        ["add", "sum,"],
        ["add,", "--include", "sum,", "--"],
    ],
    ids=" ".join,
)
def test_a_list_of_ops_may_have_spaces(words, run_here, script, device, capsys):
    name = script(f"import sys, torch; x = torch.ones(4, device='{device}'); (x * x + x).sum(); print(sys.argv[1:])")
    run_here("--device", device.type, "--include", *words, name, "mul")
    out, errors = capsys.readouterr()
    assert out == "['mul']\n" and "add.Tensor" in errors and "sum.dim" in errors and "mul.Tensor" not in errors


def test_an_installed_command_runs_and_leaves_the_last_word_to_its_children(run_here, tmp_path, device, capsys):
    (tmp_path / "f2py").mkdir()  # NumPy's command is quicker than torchrun
    with pytest.raises(SystemExit) as stop:
        run_here("--device", device.type, "--compare", "f2py", "-v")
    out, errors = capsys.readouterr()
    assert not stop.value.code and out.strip() == numpy.__version__ and "xpu_extension" not in errors


def test_a_missing_module_is_named(run_here, device):
    with pytest.raises(SystemExit, match="No module named absent_module"):
        run_here("--device", device.type, "-m", "absent_module")


@pytest.mark.parametrize("code", [3, "a message", None])
def test_an_exit_passes_through_and_is_reported(code, run_here, script, device, capsys):
    name = script(f"import torch; x = torch.ones(4, device='{device}'); x * x + x; raise SystemExit({code!r})")
    with pytest.raises(SystemExit) as stop:
        run_here("--device", device.type, "--include", "add,sum", "--include=mul", "--exclude", "mul", "--check", name)
    errors = capsys.readouterr().err
    assert stop.value.code == code and "add.Tensor" in errors and "mul.Tensor" not in errors


@pytest.mark.parametrize("mismatches", [[], ["wrong"]])
def test_quiet_hides_all_but_mismatches(mismatches, run_here, script, monkeypatch, capsys):
    monkeypatch.setattr(process, "enable", mock.Mock(return_value=mock.Mock(mismatches=mismatches)))
    run_here("--device", "cpu", "--quiet", "--check", "--strict", "--background", script(""))
    process.enable.assert_called_once_with(
        include=None, exclude=None, device="cpu", strict=True, check=True, background=True
    )
    assert bool(capsys.readouterr().err) == bool(mismatches)


def test_the_overrides_wait_for_cuda(run_here, script, monkeypatch, capsys):
    waiting = []
    monkeypatch.setattr(process, "enable", mock.Mock(return_value=Report()))
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: False, device_count=lambda: 1, _lazy_call=waiting.append
    ):
        run_here(script(""))
    assert "never used the GPU" in capsys.readouterr().err and not process.enable.called
    waiting[0]()
    assert process.enable.called


@pytest.mark.parametrize("source", ["def f(): 1 / 0\nf()", "def f(:", "raise KeyboardInterrupt"])
def test_a_failure_looks_as_under_python(source, script, tmp_path):
    # Loaded by its path, since the package would take seconds to import PyTorch.
    driver = f"import runpy; m = runpy.run_path({_program.__file__!r}); m['become'](m['find_script']('script.py'), [])"
    plain, ours = python(tmp_path, script(source)), python(tmp_path, "-c", driver)
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)


def test_threads_children_stdin_and_ctrl_c(script, tmp_path, device):
    name = script(f"""
        import multiprocessing, os, pickle, signal, sys, threading

        class Point:
            pass

        def late():
            threading.main_thread().join()
            eval("x + x")
            print(type(pickle.loads(pickle.dumps(Point()))).__name__)

        if __name__ == "__main__":
            if not os.fork():
                sys.exit()
            os.wait()
            child = multiprocessing.get_context("spawn").Process(target=Point)
            child.start()
            child.join()
            print(child.exitcode, input())
            import torch
            x = torch.tensor([1.0], device="{device}")
            threading.Thread(target=late).start()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
    """)
    done = python(tmp_path, *RUN, "--device", device.type, name, stdin="typed\n")
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "0 typed\nPoint\n"), done.stderr
    traceback, report = done.stderr.split("\nxpu_extension:\n")
    assert traceback.partition("Traceback")[2].count('File "') == 1 and "KeyboardInterrupt" in traceback
    assert ["add.Tensor", "1", "0"] in [line.split() for line in report.splitlines()]


def test_each_rank_reports_under_torchrun(script, tmp_path, device):
    name = script(f"import torch; x = torch.ones(4, device='{device}'); x + x")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = python(tmp_path, *torchrun, *RUN, "--device", device.type, "--report", "ops.json", name)
    assert done.returncode == 0, done.stderr
    assert [json.loads((tmp_path / name).read_text())["rank"] for name in ("ops.json", "ops.rank1.json")] == [0, 1]
    assert [done.stderr.count(text) for text in ("rank 0 of 2:", "rank 1 of 2:", "add.Tensor")] == [1, 1, 2]


def test_children_have_the_options_and_report_their_own_work(script, run_here, device, tmp_path, capfd):
    name = script(f"""
        import multiprocessing, os, subprocess, sys

        def work(how):
            import torch, xpu_extension
            x = torch.ones(4, device="{device}")
            x * x + x
            print(how, xpu_extension.is_enabled(), flush=True)

        def load(batch):
            import torch
            torch.ones(4) + 1
            return torch.cuda.is_initialized()

        if __name__ == "__main__" and sys.argv[1:] == ["relaunch"]:
            import xpu_extension, torch  # in this order, the package is half imported when PyTorch is ready
            work("relaunch")
            child = multiprocessing.get_context("forkserver").Process(target=work, args=["forkserver"])
            child.start()
            child.join()
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=load, multiprocessing_context="spawn")
            print("loader", *loader)
        elif __name__ == "__main__":
            subprocess.run([sys.executable, __file__, "relaunch"], check=True)
    """)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        run_here("--device", device.type, "--include", "add", "--report", "ops.json", name)
    out, errors = capfd.readouterr()
    assert [json.loads(path.read_text())["hits"] for path in tmp_path.glob("*.json")] == [{"add.Tensor": 1}]
    assert out == "relaunch True\nforkserver True\nloader False\n"
    child, _ = errors.split("\nxpu_extension:\n")
    assert child.startswith("\nxpu_extension, process ") and child.count("xpu_extension") == 1
    assert "add.Tensor" in child and "mul.Tensor" not in child


@pytest.fixture
def as_child():
    """The environment that `run --include mul` gives to its children."""
    with mock.patch.dict(os.environ):
        yield lambda served: children.pass_on({"options": {"include": ["mul"]}, "quiet": False, "served": served})


@pytest.mark.parametrize("own", ["", "print('customized')"])
def test_a_child_without_pytorch_starts_as_it_did(own, as_child, tmp_path):
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
        os.environ["PYTHONPATH"] = str(tmp_path)
    code = "import sys; print(sys.path, sys.modules.get('sitecustomize'), {'torch', 'xpu_extension'} & {*sys.modules})"
    before = python(tmp_path, "-c", code)
    as_child("cpu")
    after = python(tmp_path, "-c", code)
    assert (after.returncode, after.stdout, after.stderr) == (0, before.stdout, "")


def test_a_child_without_the_package_runs_unharmed(as_child, tmp_path):
    (tmp_path / "torch.py").touch()
    as_child("cpu")
    code = "import sys; sys.modules['xpu_extension'] = None; import torch; print(type(torch.__loader__).__name__)"
    done = python(tmp_path, "-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "SourceFileLoader\n", "")


def test_a_child_waits_for_cuda_and_gives_way_to_its_own_run(as_child, run_here, script, monkeypatch, capsys):
    waiting = []
    monkeypatch.setattr(process.Run, "inherited", None)
    monkeypatch.setattr(process, "enable", mock.Mock(return_value=Report()))
    as_child("cuda")
    with mock.patch.multiple(torch.cuda, device_count=lambda: 0, _lazy_call=waiting.append):
        process.join_parent()
    assert not process.enable.called
    waiting[0]()
    process.enable.assert_called_once_with(include=["mul"])

    run_here("--device", "cpu", "--include", "add", script("import os; print(os.environ['PYTHONPATH'])"))
    waiting[0]()
    assert process.enable.call_args.kwargs["include"] == ["add"]
    out, errors = capsys.readouterr()
    assert out.count("children") == 1 and errors.count("xpu_extension") == 1


@pytest.mark.gpu
def test_a_program_can_fork_before_it_uses_the_gpu(script, tmp_path, device):
    if device.type != "cuda":
        pytest.skip("only CUDA is started late")
    name = script("""
        import multiprocessing, torch

        def use_the_gpu():
            x = torch.ones(4, device="cuda")
            assert (x + x).tolist() == [2.0] * 4

        assert not torch.cuda.is_initialized()
        child = multiprocessing.get_context("fork").Process(target=use_the_gpu)
        child.start()
        child.join()
        assert child.exitcode == 0
        use_the_gpu()
    """)
    done = python(tmp_path, *RUN, "--strict", name)
    assert done.returncode == 0 and "add.Tensor" in done.stderr, done.stderr


def test_help_does_not_import_triton(tmp_path):
    code = "import sys, xpu_extension.__main__ as m; m.make_parser().print_help(); sys.exit('triton' in sys.modules)"
    done = python(tmp_path, "-c", code)
    assert done.returncode == 0 and "Run a script" in done.stdout, done.stderr
