"""Measuring and scheduling, on the cheapest workloads. Nothing here depends on a time."""

import functools
import os
import time
from multiprocessing import Pipe

import pytest
import torch

import xpu_extension
from tests.benchmark.results import STEP_GROUP, Results
from tests.benchmark.whole_steps import measurement, schedule
from tests.benchmark.whole_steps.agreement import checked
from tests.benchmark.whole_steps.schedule import Job, Schedule, measure_steps
from tests.benchmark.whole_steps.steps import Training
from tests.benchmark.whole_steps.workloads import WORKLOADS, Workload


@pytest.fixture
def run(tmp_path):
    return Results.start("cpu", path=tmp_path / "results.json")


def saved(run):
    return Results.load(run.path).groups[STEP_GROUP]


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """Both parts of a measurement, in this process."""
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(variable, "")  # so that it is restored
    return lambda name, column: functools.reduce(dict.__or__, measurement.measure(name, column, "cpu", tmp_path))


def test_run_saves_every_column(run):
    assert measure_steps(run, ["ppo"], ["native", "ours", "fused", "compile"], seconds=120, most_jobs=2)
    row = saved(run)["ppo"]
    assert row.pop("fused")["unchanged"]
    assert set(row) == {"native", "ours"}
    assert row["ours"]["hits"]
    assert row["ours"]["losses"] == pytest.approx(row["native"]["losses"], rel=1e-4)
    assert all({"first_step_s", "side_by_side", "step_ms", "eager_step_ms"} <= set(entry) for entry in row.values())


def test_fused_model_agrees_with_eager(measured, monkeypatch):
    pytest.importorskip("tests.model_libraries")
    monkeypatch.setattr(
        measurement, "overrides", lambda device: xpu_extension.use_open_triton(device=device, include="fused_norm")
    )
    row = checked({"sampling": {column: measured("sampling", column) for column in ("native", "fused")}})["sampling"]
    assert "error" not in row["fused"]
    assert row["fused"]["hits"]["fused_norm"]


def test_compiled_model_runs_in_its_own_turns_only(measured, monkeypatch):
    calls = []

    def wrap(model):
        wrapper = torch.nn.Sequential(model)
        wrapper.register_forward_pre_hook(lambda module, args: calls.append(args))
        return wrapper

    monkeypatch.setattr(torch, "compile", wrap)
    assert "step_ms" in measured("ppo", "compile")
    assert len(calls) == measurement.CHECKED_STEPS + 1


def test_losses_are_means_over_seeds_from_the_same_start(measured, monkeypatch):
    def noisy(small):
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1))
        adam = functools.partial(torch.optim.Adam, lr=0.1)
        return Training(model, lambda model: model(torch.ones(4, 8)).square().mean(), optimizer=adam)

    def losses(seed, seeds):
        monkeypatch.setattr(measurement, "SEED", seed)
        monkeypatch.setitem(WORKLOADS, "noisy", Workload(noisy, 0, seeds=seeds))
        return measured("noisy", "native")["losses"]

    alone = torch.tensor([losses(seed, 1) for seed in (5, 6, 7)])
    assert alone.std(0).all()
    assert losses(5, 3) == pytest.approx(alone.mean(0).tolist())


def test_time_does_not_count_without_a_hit(measured, monkeypatch):
    monkeypatch.setattr(measurement, "overrides", lambda device: xpu_extension.use_open_triton(False))
    assert measured("ppo", "ours")["error"] == "no Triton kernel ran"


def failing(name, column, device, cache):
    if name == "library":
        import a_missing_library  # noqa: F401
    if name == "hang":
        time.sleep(600)
    yield {"first_step_s": 1, "held_bytes": 0}
    if name == "crash":
        os._exit(3)
    yield {"step_ms": 1, "eager_step_ms": 2}


@pytest.mark.parametrize(
    ("seconds", "errors"),
    [
        (
            120,
            {
                "library": "ModuleNotFoundError: No module named 'a_missing_library'",
                "fine": None,
                "crash": "the process died with exit status 3",
            },
        ),
        (0.1, {"hang": "stopped after 0.1 s"}),
    ],
    ids=["errors", "hang"],
)
def test_a_failure_costs_only_its_own_entry(seconds, errors, run, monkeypatch):
    monkeypatch.setattr(schedule, "measure", failing)
    Schedule(run, [Job(name, "ours", 1) for name in errors], float("inf"), 2, seconds).run()
    assert {name: row["ours"].get("error") for name, row in saved(run).items()} == errors


def test_one_at_a_time_each_job_is_timed_before_the_next_starts(run, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "measure", failing)
    Schedule(run, [Job("fine", column, 1) for column in ("native", "ours")], float("inf"), 1, 60).run()
    columns = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert columns == ["fine, native"] * 2 + ["fine, ours"] * 2


def test_jobs_share_the_memory_and_are_timed_alone(run, monkeypatch):
    """In gigabytes. A waiting job keeps 1, and "greedy" takes more than its estimate."""
    estimates = {"a": 4, "b": 4, "large": 9, "greedy": 2, "c": 3}
    peaks, taken, starting = estimates | {"greedy": 10}, {}, set()

    class Child:
        def __init__(self, function, name, *args):
            self.name, self.resumed = name, False
            self.connection, _ = Pipe()  # ready at once, since its other end closes
            starting.add(name)
            taken[name] = peaks[name]
            self.fits = sum(taken.values()) <= 10
            if not self.fits:
                taken[name] = 0

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def answer(self, seconds):
            starting.discard(self.name)
            if self.resumed:
                assert not starting and sum(taken.values()) - 1 + peaks[self.name] <= 10
                return {"step_ms": 1, "eager_step_ms": 2}
            taken[self.name] = 1
            return {"first_step_s": 1, "held_bytes": 0} if self.fits else {"error": "CUDA out of memory"}

        def resume(self):
            self.resumed = True

        def stop(self):
            del taken[self.name]

    monkeypatch.setattr(schedule, "Child", Child)
    Schedule(run, [Job(name, "ours", size * 1e9) for name, size in estimates.items()], 10e9, 8, 60).run()
    entries = {name: row["ours"] for name, row in saved(run).items()}
    assert {name for name, entry in entries.items() if "step_ms" in entry} == set(estimates)
    assert {name for name, entry in entries.items() if "side_by_side" in entry} == {"a", "b"}
