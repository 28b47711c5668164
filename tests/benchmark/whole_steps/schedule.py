"""Measures in waves: first steps side by side, as far as memory allows, and then the timings one at a time.

Each pair of workload and column is a job with a process of its own. Between its first steps and its timing the process
waits, and keeps only its model on the device, so nothing is built or compiled twice.
"""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests.benchmark.models.isolation import Child
from tests.benchmark.results import PYTORCHS_COMPILERS, STEP_GROUP, Results
from tests.benchmark.whole_steps.agreement import checked
from tests.benchmark.whole_steps.measurement import measure
from tests.benchmark.whole_steps.workloads import WORKLOADS
from xpu_extension._launchers.cpp_build import BuildError, load_launcher

COLUMNS = {"eager": "native", "block": "ours", "fuse": "fused", "compiled": "compiled", "compile": "compile"}
COLUMNS |= {"reduce-overhead": "graphs"}
CONTEXT_BYTES = 1e9  # what a process takes on the device besides its tensors
USABLE_SHARE = 0.95  # of the device's memory; the rest is for estimates that fall short


@dataclass(eq=False)
class Job:
    name: str
    column: str
    needs: float  # bytes on the device, at present
    retried: bool = False
    entry: dict = field(default_factory=dict)
    child: Child | None = None
    deadline: float = 0


def usable_memory(results: Results) -> float:
    return USABLE_SHARE * torch.cuda.get_device_properties(results.device).total_memory if results.card else math.inf


def measure_steps(results: Results, names: list[str], columns: list[str], seconds: float, most_jobs: int) -> bool:
    """Allow first steps and timings `seconds` each. Tell whether all of ours and eager's count."""
    # By column, so that a run that is cut short has ours, and so that a wave's jobs take about equally long.
    jobs = [
        Job(name, column, WORKLOADS[name].gigabytes * 1e9 + CONTEXT_BYTES)
        for column in COLUMNS.values()
        for name in names
        if column in columns and (column not in PYTORCHS_COMPILERS or (results.card and WORKLOADS[name].compiles))
    ]
    Schedule(results, jobs, usable_memory(results), most_jobs, seconds).run()
    rows = checked(results.groups.get(STEP_GROUP, {})).values()
    return not any("error" in row[column] for row in rows for column in row if column not in PYTORCHS_COMPILERS)


@dataclass
class Schedule:
    results: Results
    pending: list[Job]
    memory: float
    most_jobs: int
    seconds: float
    group: str = STEP_GROUP
    measure: Callable | None = None  # in place of a whole step's
    starting: list[Job] = field(default_factory=list)
    waiting: list[Job] = field(default_factory=list)

    def run(self):
        if self.results.card:
            with suppress(BuildError):  # once for a machine, so no part of a first step; without it each block warns
                load_launcher()
        while self.pending:
            with ExitStack() as wave:
                while self._start_what_fits(wave):
                    self._collect_first_steps()
                # The last to wait goes first: each job's peak is known to fit beside those that waited before it.
                while self.waiting:
                    self._time(self.waiting.pop())

    def _start_what_fits(self, wave) -> bool:
        for job in list(self.pending):
            present = self.starting + self.waiting
            fits = job.needs + sum(other.needs for other in present) <= self.memory
            # One at a time, nothing is gained by waiting, and a run that is cut short keeps its timings.
            if not present or (fits and len(self.starting) < self.most_jobs and self.most_jobs > 1):
                cache = Path(wave.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                job.child = wave.enter_context(
                    Child(self.measure or measure, job.name, job.column, self.results.device, cache)
                )
                job.deadline, job.entry = time.monotonic() + self.seconds, {}
                self.pending.remove(job)
                self.starting.append(job)
        if len(self.starting) > 1:
            for job in self.starting:
                job.entry["side_by_side"] = True
        return bool(self.starting)

    def _collect_first_steps(self):
        patience = min(job.deadline for job in self.starting) - time.monotonic()
        ready = wait([job.child.connection for job in self.starting], max(patience, 0))
        for job in list(self.starting):
            if job.child.connection in ready:
                job.entry |= job.child.answer(self.seconds)
            elif time.monotonic() >= job.deadline:
                job.entry["error"] = f"stopped after {self.seconds:g} s"
            else:
                continue
            self.starting.remove(job)
            if job.entry.keys() & {"error", "unchanged", "is_complete"}:
                self._finish(job)
            else:
                job.needs = job.entry.pop("held_bytes") + CONTEXT_BYTES
                self.waiting.append(job)
                self.results.put(
                    self.group, job.name, job.column, job.entry | {"error": "the run ended before its turn"}
                )
                print(f"{job.name}, {job.column}: first step {job.entry['first_step_s']:.1f} s", flush=True)

    def _time(self, job):
        job.child.resume()
        job.entry |= job.child.answer(self.seconds)
        self._finish(job)

    def _finish(self, job):
        job.child.stop()
        self.results.put(self.group, job.name, job.column, job.entry)
        error = job.entry.get("error", "")
        figures = [f"{key} {job.entry[key]:.6g}" for key in ("step_ms", "eager_step_ms", "tokens") if key in job.entry]
        print(f"{job.name}, {job.column}: {error or ', '.join(figures) or 'same'}", flush=True)
        if _lacked_memory(error) and not job.retried:
            self.pending.append(Job(job.name, job.column, self.memory, retried=True))


def _lacked_memory(error):
    """As the allocator, the driver, cuBLAS and cuDNN say it."""
    return any(sign in error for sign in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"))
