"""`run` with `--fuse`, `--compile`, `--compare` and `--report`."""

import json
import os

import pytest

from tests.verify.cli.test_run_command import RUN, python
from xpu_extension._cli import report_file

TRAIN = """
import json, os, sys, torch

class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight

def state():
    registrations = torch._C._dispatch_dump("aten::neg")
    return "-i"[registrations != without_overrides] + "-f"["forward" in vars(model[0])]

device, steps = sys.argv[1], int(sys.argv[2])
without_overrides, states = torch._C._dispatch_dump("aten::neg"), []
torch.manual_seed(0)
model, x = torch.nn.Sequential(Norm()).to(device), torch.randn(2, 8, device=device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(steps):
    loss = torch.nn.MSELoss()(model(x), x)
    states.append(state())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
os.chdir("..")
print(json.dumps([loss.item(), states]))
sys.exit(3)
"""


@pytest.fixture
def train(run_here, script, device, tmp_path, capsys):
    """Returns the last loss, the printed report and the written one."""

    def train(*options, steps):
        os.chdir(tmp_path)
        with pytest.raises(SystemExit, match="3"):
            run_here("--device", device.type, "--report", "r.json", *options, script(TRAIN), str(device), str(steps))
        out, errors = capsys.readouterr()
        return json.loads(out)[0], errors, json.loads((tmp_path / "r.json").read_text())

    return train


@pytest.mark.parametrize(
    ("flag", "op", "calls", "outcome"),
    [("--fuse", "fused_norm", 2, "1 module fused"), ("--compile", "compiled_graph", 4, "compiled")],
)
def test_the_model_is_changed_from_its_first_call(flag, op, calls, outcome, train):
    expected, _, plain = train(steps=2)
    loss, errors, report = train(flag, steps=2)
    assert loss == pytest.approx(expected, rel=1e-4) and op not in plain["hits"] and report["hits"][op] == calls
    assert report["models"] == [{"class": "Sequential", "outcome": outcome, "count": 1}] and report["verdict"] is None
    assert f"Sequential: {outcome}" in errors


def test_a_compiled_trial_starts_natively(train):
    _, _, report = train("--compare", "--compile", "--exclude", "add, fill, mean, mse_loss_backward", steps=36)
    assert report["hits"]["compiled_graph"] == 2 * (36 - 25) and report["verdict"]["native"]["steps"] == 20


def test_too_few_steps_change_nothing(train):
    expected, _, _ = train("--include", "neg", steps=3)
    loss, errors, report = train("--compare", "--compile", steps=3)
    assert loss == expected and "Too few steps" in errors and "All ran natively" in errors
    assert report["verdict"]["outcome"] == "too few steps" and not report["hits"]


def test_native_steps_have_nothing_of_ours_installed(script, tmp_path, device):
    options = "--device", device.type, "--compare", "--fuse", "--include", "fused_norm", "--report", "r.json"
    done = python(tmp_path, *RUN, *options, script(TRAIN), str(device), "70")
    assert done.returncode == 3, done.stderr
    states, report = json.loads(done.stdout)[1], json.loads((tmp_path / "r.json").read_text())
    assert set(states) == {"--", "if"} and states.count("if") == report["hits"]["fused_norm"]
    verdict = report["verdict"]
    assert verdict["native"]["steps"] == verdict["ours"]["steps"] == 20 and verdict["summary"] in done.stderr
    assert verdict["unserved"] and verdict["step"] == "SGD.step"
    assert (device.type == "cpu") == (verdict["limit"] is None) == (verdict["ours"]["peak_bytes"] is None)


def test_a_report_that_cannot_be_written_leaves_the_status_alone(run_here, script, tmp_path, device, capsys):
    (tmp_path / "out").mkdir()
    name = script("import os; os.rmdir('out')")
    assert run_here("--device", device.type, "--quiet", "--report", "out/r.json", name) == 0
    assert "could not be written" in capsys.readouterr().err


def test_fallbacks_are_written_with_their_reasons(run_here, script, tmp_path, device, capsys):
    name = script(f"import torch; torch.empty(0, device='{device}').sum()")
    run_here("--device", device.type, "--quiet", "--report", "r.json", name)
    fallbacks = json.loads((tmp_path / "r.json").read_text())["fallbacks"]
    assert fallbacks == [{"op": "sum.dim_IntList", "reason": "empty tensor", "calls": 1}]
    assert not capsys.readouterr().err


def test_no_process_overwrites_anothers_report(tmp_path):
    path = tmp_path / "r.json"
    uses = [(0, True), (1, True), (None, True), (None, False)]
    written = [report_file.write(path, {"use": index}, *use) for index, use in enumerate(uses)]
    assert written == [path, tmp_path / "r.rank1.json", tmp_path / f"r.process{os.getpid()}.json", None]
    assert [json.loads(one.read_text())["use"] for one in written[:3]] == [0, 1, 2]
