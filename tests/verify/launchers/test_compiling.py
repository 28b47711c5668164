"""Compiling side by side, ahead of the backward pass, and in the background.

Without a GPU a plan's kernels are compiled for the H100 all the same, and then interpreted.
"""

import contextlib
import functools
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget

import xpu_extension
from tests import launchers
from tests.benchmark.cases import CASES as BENCHMARKS
from tests.plans import variants_of
from tests.verify.compiler.harness import compiled
from tests.verify.fresh_process import run_in_fresh_process
from xpu_extension._base import errors
from xpu_extension._base.threads import Helper
from xpu_extension._compat import triton_compiler, triton_jobs, triton_worker
from xpu_extension._launchers import kernels, lookahead
from xpu_extension.ops.core.language import jit
from xpu_extension.ops.core.plan import Kind
from xpu_extension.ops.core.variant import leaves

SM_90 = GPUTarget("cuda", 90, 32)


class Compiler:
    """Stands before Triton's. It notes who asks for what, and holds the helpers while it is not `open`."""

    def __init__(self, real):
        self.real, self.open, self.calls, self.error = real, threading.Event(), [], None

    def __call__(self, variant, target, cached_only=False):
        if not cached_only:
            self.calls.append((variant, threading.current_thread()))
            if self.error:
                raise self.error
        return self.real(variant, target) if self.real else mock.Mock(metadata=mock.Mock(shared=0))

    def in_worker(self, variant, target):
        assert self.open.wait(300)


def has_settled():
    is_guessing = any(getattr(thread, "_target", None) is lookahead._compile for thread in threading.enumerate())
    return not is_guessing and all(job.done() for job in list(triton_jobs._jobs.values()) if job.has_helper)


@pytest.fixture
def fresh(device, monkeypatch):
    """No kernel is known to this process."""
    monkeypatch.setattr(triton_jobs, "_jobs", {})
    monkeypatch.setattr(triton_compiler, "was_cold", True)
    monkeypatch.setattr(triton_worker, "_workers", None)
    monkeypatch.setattr(triton_worker, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(lookahead, "_seen", set())
    monkeypatch.setattr(errors, "_warned", {})
    monkeypatch.setattr(kernels, "_compiled_for", functools.cache(kernels._compiled_for.__wrapped__))
    if device.type == "cpu":
        monkeypatch.setattr(kernels, "target_of", lambda place: SM_90)


@pytest.fixture
def compiler(fresh, device, monkeypatch):
    compiler = Compiler(device.type != "cpu" and triton_compiler.run_compiler)
    monkeypatch.setattr(triton_compiler, "run_compiler", compiler)
    monkeypatch.setattr(triton_jobs.Job, "_is_cached", lambda job: False)
    monkeypatch.setattr(triton_jobs, "compile_in_worker", compiler.in_worker)
    yield compiler
    compiler.open.set()
    launchers.wait_for(has_settled)


@pytest.fixture(params=launchers.NAMES)
def launcher(request, device):
    with launchers.using(launchers.new_launcher(request.param, device.type)):
        yield


def test_a_plans_kernels_are_compiled_at_the_same_time(monkeypatch):
    variants, together = [mock.Mock(kernel=has_settled) for _ in range(2)], threading.Barrier(2)
    monkeypatch.setattr(triton_compiler, "run_compiler", lambda *_: together.wait(300))
    jobs = triton_jobs.jobs_for(variants, "target")
    triton_jobs.finish(jobs)
    assert sorted(job.compiled() for job in jobs) == [0, 1]


def test_threads_that_need_one_kernel_compile_it_once(compiler, launcher, enable, x):
    report = enable()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.add, [x] * 4, [x] * 4))
    xpu_extension.disable()
    assert report.hits["add"] == 4 and len(compiler.calls) == 1


def test_ctrl_c_in_a_compilation_changes_nothing_and_it_can_be_repeated(compiler, launcher, block, x):
    compiler.error = KeyboardInterrupt()
    with block() as report:
        with pytest.raises(KeyboardInterrupt):
            x.add_(1)
        compiler.error = None
        x.add_(1)
    assert x.tolist() == [[2.0] * 8] * 4
    assert (report.hits["add"], report.fallbacks) == (1, {})


def test_a_fork_waits_for_a_running_compilation():
    def script():
        import os
        import threading
        from unittest import mock

        from xpu_extension._compat import triton_compiler, triton_jobs

        started, go = threading.Event(), threading.Event()
        triton_compiler.run_compiler = lambda *_: started.set() or go.wait()
        triton_jobs.start(jobs := triton_jobs.jobs_for([mock.Mock()], "target"))
        started.wait()
        os.register_at_fork(before=go.set)
        if not (child := os.fork()):
            os._exit(not (jobs[0].done() and triton_jobs.compile_variant(mock.Mock(kernel=script), "target")))
        assert os.waitpid(child, 0)[1] == 0

    assert run_in_fresh_process(script, PYTHONWARNINGS="ignore::DeprecationWarning") == ""


def test_a_helper_leaves_the_programs_warning_filters_alone(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    jobs = triton_jobs.jobs_for(variants_of(torch.neg, (torch.empty(9),)), SM_90)
    with mock.patch.object(warnings, "catch_warnings", side_effect=AssertionError):
        triton_jobs.start(jobs)
        assert jobs[0].result(300).kernel


FORWARDS = {
    "layer norm": lambda x, weight: F.layer_norm(x, weight.shape, weight),
    "gelu": lambda x, weight: F.gelu(x),
    "in place": lambda x, weight: x.clone().relu_(),
    "broadcast": lambda x, weight: x * weight,
    "cast": lambda x, weight: x.half(),
    "softmax": lambda x, weight: x.softmax(1),
    "after an embedding": lambda x, weight: F.embedding(torch.arange(5, device=x.device), x).tanh(),
    "after a dropout": lambda x, weight: torch.native_dropout(x, 0.25, True)[0].tanh(),
    "after a linear layer": lambda x, weight: F.linear(x.detach()[None], x.new_ones(32, 32), weight).tanh(),
    "cross entropy": lambda x, weight: F.cross_entropy(x, torch.arange(len(x), device=x.device)),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_call_has_its_backward_compiled(name, compiler, launcher, block, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((16, 32), (32,)))
    grad = torch.randn_like(FORWARDS[name](x, weight))
    compiler.open.set()
    with block(strict=True) as report:
        y = FORWARDS[name](x, weight)
        launchers.wait_for(has_settled)
        before, hits = len(compiler.calls), report.hits.total()
        torch.autograd.grad(y, (x, weight), grad, allow_unused=True)
    assert report.hits.total() > hits and len(compiler.calls) == before


@pytest.mark.parametrize("cause", ["no_grad", "warm cache"])
def test_nothing_is_compiled_ahead_under(cause, compiler, launcher, block, x, monkeypatch):
    monkeypatch.setattr(triton_compiler, "was_cold", cause != "warm cache")
    with block(), torch.set_grad_enabled(cause != "no_grad"):
        F.gelu(x.requires_grad_())
    launchers.wait_for(has_settled)
    assert len(compiler.calls) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_forward_graph_has_its_backward_compiled(dynamic, compiler, block, device):
    def loss(x, weight, scale):
        return (F.layer_norm(F.gelu(x @ weight).transpose(0, 1), (8,), scale)[1:] ** 2).mean()

    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5, 6), (6, 8), (8,))]
    compiler.open.set()
    with block(strict=True) as report:
        y = compiled(loss, dynamic)(*leaves)
        seed = torch.ones_like(y)
        launchers.wait_for(has_settled)
        before, groups = len(compiler.calls), report.hits["fused_group"]
        torch.autograd.grad(y, leaves, seed)
    assert report.hits["fused_group"] > groups and len(compiler.calls) == before


def test_the_kernels_that_are_expected_next_are_not_looked_for_with_a_warm_cache(fresh, monkeypatch):
    monkeypatch.setattr(triton_compiler, "was_cold", False)
    monkeypatch.setattr(triton_compiler, "run_compiler", lambda variant, target: "from the cache")
    expected = iter([later := mock.Mock()])
    triton_jobs.finish(triton_jobs.jobs_for([mock.Mock(kernel=print)], SM_90), expected)
    assert list(expected) == [later]


def test_pytorch_serves_a_call_until_its_kernel_is_ready(compiler, launcher, block, x):
    with block(background=True, strict=True) as report:
        results = [x + x, x + x]
        assert (report.hits, report.fallbacks) == ({}, {("add.Tensor", "compiling"): 2})
        compiler.open.set()
        launchers.wait_for(lambda: results.append(x + x) or report.hits)
    assert all(result.tolist() == [[2.0] * 8] * 4 for result in results)
    assert report.hits["add"] + report.fallbacks.total() == len(results)
    assert [type(thread) for _, thread in compiler.calls] == [Helper]


def test_a_block_that_waits_is_served_at_once_meanwhile(compiler, launcher, block, x):
    with block(background=True) as outer:
        x + x
        with block() as inner:
            x + x
        x + x
    assert (inner.hits["add"], inner.fallbacks) == (1, {})
    assert (outer.hits["add"], outer.fallbacks.total()) == (1, 1)


def test_training_goes_on_while_compiling(compiler, launcher, block, device):
    x, target = torch.randn(4, 8, device=device, requires_grad=True), torch.arange(4, device=device)

    def gradient():
        return torch.autograd.grad(F.cross_entropy(F.layer_norm(x, (8,)), target), x)

    with block(background=True, strict=True) as report:
        early = gradient()
        assert not report.hits and {reason for _, reason in report.fallbacks} == {"compiling"}
        compiler.open.set()
        launchers.wait_for(has_settled)
        late = gradient()
    assert report.hits["cross_entropy_backward"] == report.hits["native_layer_norm_backward"] == 1
    torch.testing.assert_close((early, late), (gradient(),) * 2)


def test_a_failure_in_the_background_warns_and_falls_back(compiler, launcher, block, x):
    compiler.error = RuntimeError("out of registers")
    compiler.open.set()
    with block(background=True) as report, pytest.warns(RuntimeWarning, match="out of registers"):
        launchers.wait_for(lambda: x + x is None or report.fallbacks["add.Tensor", "kernel failed to build"])
    assert not report.hits


def test_a_compiled_graph_runs_op_by_op_until_its_kernels_are_ready(compiler, launcher, block, x):
    torch.compiler.reset()
    function = xpu_extension.compile(lambda x: (x * 3 + 1).relu())
    with block(background=True, strict=True) as report:
        early = function(x)
        assert (report.hits, report.fallbacks) == ({}, {("compiled_graph", "compiling"): 1})
        compiler.open.set()
        launchers.wait_for(has_settled)
        late = function(x)
    assert report.hits["fused_group"] == 1 and early.tolist() == late.tolist() == [[4.0] * 8] * 4


def test_another_process_compiles_and_then_ends(fresh, block, x, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_compiler, "was_cold", False)
    with (
        mock.patch("triton.compiler.ASTSource.make_ir", side_effect=AssertionError("compiled here")),
        launchers.using(launchers.new_launcher("cpp", device.type)),
        block(background=True, strict=True) as report,
    ):
        launchers.wait_for(lambda: x + x is None or report.hits)
    assert report.fallbacks["add.Tensor", "compiling"]
    launchers.wait_for(lambda: triton_worker._workers is None)


def test_a_graphs_kernels_are_compiled_by_the_workers(fresh, block, x, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    function = xpu_extension.compile(lambda x: F.silu(x * 3 + 1).softmax(1))
    with (
        mock.patch("triton.compiler.ASTSource.make_ir", side_effect=AssertionError("compiled here")),
        block(background=True, strict=True) as report,
    ):
        launchers.wait_for(lambda: function(x) is None or report.hits)
    assert report.hits["fused_group"] == 1


def test_the_workers_end_with_a_program_that_is_killed():
    def script():
        import os
        from pathlib import Path

        from tests.launchers import wait_for
        from xpu_extension._compat import triton_worker

        triton_worker.start_workers()
        wait_for(triton_worker.are_ready)
        print(*[path.read_text() for path in Path("/proc/self/task").glob("*/children")], flush=True)
        os._exit(0)

    def is_running(stat):
        with contextlib.suppress(OSError):
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
            return state != "Z" and group in helpers

    helpers = run_in_fresh_process(script).split()
    assert helpers
    launchers.wait_for(lambda: not any(map(is_running, Path("/proc").glob("[0-9]*/stat"))))


def test_a_kernel_in_tritons_cache_needs_no_worker(fresh, monkeypatch):
    (variant,) = variants_of(torch.neg, (torch.empty(9),))
    with triton_compiler.alone():
        triton_compiler.run_compiler(variant, SM_90)
    monkeypatch.setattr(triton_compiler, "was_cold", False)
    monkeypatch.setattr(triton_jobs, "compile_in_worker", worker := mock.Mock())
    triton_jobs.start(jobs := triton_jobs.jobs_for([variant], SM_90), background=True)
    assert jobs[0].result(300).kernel and not worker.called


def test_the_program_compiles_if_the_worker_cannot_start(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sys.executable", os.devnull)
    triton_jobs.start(jobs := triton_jobs.jobs_for(variants_of(torch.neg, (torch.empty(9),)), SM_90), background=True)
    assert jobs[0].result(300).kernel


def test_every_built_in_kernel_reaches_the_worker_as_it_is():
    def described(variant):
        return variant.kernel, [vars(one) if isinstance(one, Kind) else one for _, one in leaves(variant.parameters)]

    for variant in {one for case in BENCHMARKS for one in variants_of(case.ours, case.make("meta"))}:
        request = triton_worker.request_for(variant, SM_90)
        assert request and described(pickle.loads(request)[0]) == described(variant), variant


@jit
def users_kernel():
    pass


def test_a_users_kernel_does_not():
    variant = variants_of(torch.neg, (torch.empty(9),))[0]
    assert triton_worker.request_for(variant._replace(kernel=users_kernel), SM_90) is None


def test_a_program_that_ends_does_not_wait_for_the_worker(tmp_path):
    def script():
        import threading
        from unittest import mock

        from xpu_extension._compat import triton_jobs

        asked = threading.Event()
        triton_jobs.Job._is_cached = lambda job: False
        triton_jobs.compile_in_worker = lambda *_: asked.set() or threading.Event().wait()
        triton_jobs.start(triton_jobs.jobs_for([mock.Mock()], "target"), background=True)
        asked.wait()

    assert run_in_fresh_process(script) == ""


@pytest.mark.gpu
def test_a_graph_can_be_captured_while_kernels_compile(fresh, launcher, block, x, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    graph, results = torch.cuda.CUDAGraph(), []
    with block(background=True, strict=True) as report, torch.cuda.graph(graph):
        launchers.wait_for(lambda: results.append(x + x) or report.hits)
    x.fill_(3)
    graph.replay()
    assert len(results) > 1 and all(result.tolist() == [[6.0] * 8] * 4 for result in results)


def test_compiling_on_a_thread_of_autograds_does_not_enrol_it(tmp_path):
    def script():
        import _thread
        import threading

        import torch
        from triton.backends.compiler import GPUTarget

        from tests.plans import variants_of
        from xpu_extension._base.threads import Helper
        from xpu_extension._compat import triton_jobs, triton_startup

        variants, ended = variants_of(lambda x: -x + x, (torch.empty(9),)), threading.Event()
        jobs = triton_jobs.jobs_for(variants, GPUTarget("cuda", 90, 32))
        triton_startup.begin_startup()
        _thread.start_new_thread(lambda: triton_jobs.finish(jobs) or ended.set(), ())
        assert ended.wait(300) and all(job.compiled() for job in jobs)
        assert [thread for thread in threading.enumerate() if type(thread) is not Helper] == [threading.main_thread()]

    assert run_in_fresh_process(script, TRITON_CACHE_DIR=tmp_path) == ""
