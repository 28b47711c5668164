"""Which of a program's steps run which way, and which are timed. The clock is the program's own."""

import gc
import weakref

import pytest
import torch
from torch import nn

import xpu_extension
from xpu_extension._compat import triton_jobs
from xpu_extension._runtime.backend import Unavailable
from xpu_extension._tools import steps, trial
from xpu_extension._tools.meter import HostMeter, meter_for
from xpu_extension._tools.models import Models

NATIVE_MS, OUR_MS = 10, 4
IN_TURNS = "n" * 10 + "o" * 8 + ("n" * 6 + "o" * 6) * 3
"""The first step is over before a marker is known."""
ONE_AFTER_THE_OTHER = "n" * 25 + "o" * 29


class Program(HostMeter):
    """Its own meter. Its record has a letter for each piece of work: n if it ran natively, and o if our way."""

    def __init__(self, device):
        self.now, self.record, self.waits, self.peak, self.device = 0, "", 0, 0, device
        self.x = torch.ones(2, device=device)
        self.model, self.optimizer = self.new_model(), None

    def new_model(self):
        return nn.Linear(2, 2, device=self.device)

    def work(self, model=None):
        loss = (model or self.model)(-self.x).sum()
        ours = xpu_extension.is_enabled()
        self.record += "no"[ours]
        self.now += OUR_MS if ours else NATIVE_MS
        self.peak = max(self.peak, 100 if ours else 300)
        return loss

    def train(self, count, accumulation=1):
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), 0.0)
        for _ in range(count):
            for _ in range(accumulation):
                self.work().backward()
            self.optimizer.step()

    @torch.no_grad()
    def infer(self, count, model=None):
        for _ in range(count):
            self.work(model)

    def mark(self):
        return self.now / 1e3

    def wait(self):
        self.waits += 1

    def reset_peak(self):
        self.peak = 0

    def peak_bytes(self):
        return self.peak

    def medians(self):
        verdict = self.trial.verdict()
        return verdict.step, pytest.approx(verdict.native.median_ms), pytest.approx(verdict.ours.median_ms)


@pytest.fixture
def program(device, enable, monkeypatch):
    program, models = Program(device), Models(device.type, "block")
    monkeypatch.setattr(trial, "meter_for", lambda device: program)
    monkeypatch.setattr(trial, "is_only_thread", lambda: True)
    monkeypatch.setattr(steps, "_has_optimizer", lambda: program.optimizer is not None)
    monkeypatch.setattr(triton_jobs, "_jobs", {})
    with xpu_extension.use_open_triton(device=device.type):
        program.x.neg()  # so that no step compiles its kernel
    program.trial = trial.Trial(models, lambda: enable(include="neg"))
    models.watch()
    yield program
    models.stop()
    program.trial.steps.stop()
    program.trial.verdict()


@pytest.mark.parametrize(("is_alone", "record"), [(True, IN_TURNS), (False, ONE_AFTER_THE_OTHER)], ids=["alone", "not"])
def test_each_step_runs_once_and_counts_for_its_own_side(is_alone, record, program, monkeypatch):
    monkeypatch.setattr(trial, "is_only_thread", lambda: is_alone)
    program.train(len(record) + 3)
    verdict = program.trial.verdict()
    assert program.record == record + "ooo" and program.trial.report.hits == {"neg": program.record.count("o")}
    for side, ms, peak in (verdict.native, NATIVE_MS, 300), (verdict.ours, OUR_MS, 100):
        assert (side.steps, side.mean_ms, side.peak_bytes) == (20, pytest.approx(ms), peak)
    assert verdict.outcome == "faster" and {"addmm", "sum"} & {one.op for one in verdict.unserved}
    assert program.waits == record.count("no") + record.count("on") + 2  # at each switch, and around the profile


def test_accumulated_batches_make_one_step(program):
    program.train(24, accumulation=12)
    assert program.record == "".join(letter * 12 for letter in IN_TURNS[:24])
    assert program.medians() == ("SGD.step", 12 * NATIVE_MS, 12 * OUR_MS)


def test_two_optimizers_make_one_step(program):
    second = program.new_model()
    last = torch.optim.Adam(second.parameters())
    for _ in range(24):
        program.train(1)
        program.work(second).backward()
        last.step()
    assert program.record == "".join(letter * 2 for letter in IN_TURNS[:24])
    assert program.medians() == ("Adam.step", 2 * NATIVE_MS, 2 * OUR_MS)


def test_an_optimizer_that_calls_its_bases_step_takes_one(program):
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD(program.model.parameters(), 0.0)  # the base's step gets its hooks too
    program.optimizer = Logged(program.model.parameters(), 0.0)
    program.train(24)
    assert program.medians() == ("Logged.step", NATIVE_MS, OUR_MS)


def test_a_step_inside_a_backward_pass_is_no_place_to_switch(program):
    program.optimizer = torch.optim.SGD(program.model.parameters(), 0.0)
    program.model.bias.register_post_accumulate_grad_hook(lambda _: program.optimizer.step())
    for _ in range(24):
        program.work().backward()
    assert program.record == "n" * 24 and program.trial.verdict().outcome == "too few steps"


def test_without_an_optimizer_a_step_is_a_call_of_the_busiest_model(program):
    program.infer(2, nn.Sequential(program.new_model()))
    program.infer(30)
    program.infer(1, nn.Sequential(program.new_model()))
    assert program.medians() == ("Linear", NATIVE_MS, OUR_MS)


def test_training_outranks_the_evaluation_before_it(program):
    program.infer(30)
    program.train(24)
    assert program.medians() == ("SGD.step", NATIVE_MS, OUR_MS)


def test_a_later_optimizer_leaves_a_result_alone_and_our_way_on(program):
    program.train(21)
    program.optimizer = torch.optim.Adam(program.model.parameters())
    program.train(12)
    assert program.record.endswith("n" + "o" * 11) and program.medians() == ("SGD.step", NATIVE_MS, OUR_MS)


@pytest.mark.parametrize("work", ["kernel", "capture"])
def test_a_step_that_compiles_is_not_timed(work, program):
    program.train(15)
    if work == "kernel":
        triton_jobs._jobs["new"] = triton_jobs.Job(None, None)
    else:
        torch.compile(lambda x: x + 1, backend="eager")(program.x)
    program.now, program.peak = program.now + 1000, 5000
    program.train(20)
    ours = program.trial.verdict().ours
    assert (ours.mean_ms, ours.peak_bytes) == (pytest.approx(OUR_MS), 100)


@pytest.mark.parametrize(("count", "words"), [(0, "saw none"), (7, "It saw 7"), (15, "3 of them went into")])
def test_too_few_steps(count, words, program):
    program.train(count)
    verdict = program.trial.verdict()
    assert verdict.outcome == "too few steps" and words in str(verdict) and verdict.speedup is None


def test_a_program_may_end_in_the_profiled_step(program):
    program.train(len(IN_TURNS))
    assert torch.autograd._profiler_enabled()
    assert program.trial.verdict().outcome == "faster" and not torch.autograd._profiler_enabled()


def test_a_programs_own_block_is_pointed_out(program, block):
    with block(include="neg"):
        program.train(24)
    assert "turns on xpu_extension itself" in str(program.trial.verdict())


def test_a_failure_of_ours_leaves_the_program_running(program, monkeypatch):
    def unavailable(device_type):
        raise Unavailable("Triton cannot be imported")

    monkeypatch.setattr(trial, "choose_backend", unavailable)
    program.train(24)
    assert len(program.record) == 24 and program.trial.verdict().summary == "No verdict: Triton cannot be imported."


def test_it_keeps_no_model_or_optimizer_alive(program):
    program.train(15)
    references = weakref.ref(program.model), weakref.ref(program.optimizer)
    program.model = program.optimizer = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.gpu
def test_a_devices_meter(device):
    meter = meter_for(device)
    meter.wait()
    meter.reset_peak()
    before, start = meter.peak_bytes(), meter.mark()
    torch.ones(2**20, device=device)
    assert meter.ms_between(start, meter.mark()) > 0 and meter.peak_bytes() >= before + 2**22
