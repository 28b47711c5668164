"""Taking some of a running program's steps natively and some our way."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from .._base.errors import StrictError, describe
from .._base.progress import status
from .._compat.torch_api import is_only_thread
from .._compat.torch_watching import compilations, finish_compilations, is_profiling
from .._dispatch.api import disable, is_enabled
from .._launchers.choice import choose_launcher, stand_in
from .._runtime.backend import Unavailable, choose_backend
from .._runtime.report import Outcome, Report
from .compare import unserved_ops
from .meter import HostMeter, meter_for
from .models import Models
from .profiling import profiling
from .steps import Marker, Steps
from .verdict import FEWEST_STEPS, Evidence, Timing, Verdict, judge

NATIVE_WARM_UP = 4
"""Steps, in which cuDNN chooses its kernels, the optimizer makes its state and the allocator fills its pool."""
OUR_WARM_UP = 3
"""Steps. Later ones that capture or compile are left out too."""
TURN = 5
"""Timed steps between two switches. Shorter turns follow drift better, but each switch costs a step."""
TIMED = 20
"""Steps each way."""

Schedule = Generator[None, None, None]
"""It runs between the program's steps, and each `yield` lets one go by."""

_OWN_CHANGES = "The program turns on xpu_extension itself, so its native steps are not PyTorch's alone."
_LEFT_INSTALLED = "Other threads kept the overrides installed for the native steps, which adds a little host time."


@dataclass
class _Side:
    marks: list[tuple[Any, Any]] = field(default_factory=list)
    """The start and the end of each timed step."""
    peaks: list[int] = field(default_factory=list)

    def timing(self, meter: HostMeter) -> Timing | None:
        if len(self.marks) < FEWEST_STEPS:
            return None
        return Timing.of([meter.ms_between(*pair) for pair in self.marks], max(self.peaks, default=None))


class Trial:
    """Steps run natively until the first switch, and our way once the trial is over."""

    def __init__(self, models: Models, enable: Callable[[], Report]) -> None:
        self._models, self._enable = models, enable
        self._reports: list[Report] = []
        self.report = Report(self._totals)
        """Of all the steps that ran our way."""
        self._is_ours = self._left_installed = False
        self._marker: Marker | None = None
        self._schedule: Schedule | None = None
        self._meter, self._native, self._ours = HostMeter(), _Side(), _Side()
        self._evidence = Evidence(models.device_type, models.mode)
        self.steps = Steps(models.device_type, self._on_marker, self._on_step)
        models.on_call = self.steps.note_call

    def verdict(self) -> Verdict:
        """Ends the trial."""
        evidence, schedule, self._schedule = self._evidence, self._schedule, None
        try:
            if schedule is not None:
                schedule.close()
            evidence.native, evidence.ours = self._native.timing(self._meter), self._ours.timing(self._meter)
        except Exception as error:
            evidence.failure = describe(error)
        if self._models.has_own_changes:
            self._note(_OWN_CHANGES)
        return judge(evidence)

    def _totals(self) -> Counter[Outcome]:
        totals: Counter[Outcome] = Counter()
        for report in self._reports:
            totals.update(dict([*report.hits.items(), *report.fallbacks.items()]))
        return totals

    def _note(self, note: str) -> None:
        if note not in self._evidence.notes:
            self._evidence.notes.append(note)

    def _on_marker(self, marker: Marker) -> None:
        """Steps of another kind start the trial anew, unless it has a result. Training outranks what went before."""
        if self._schedule is not None:
            self._schedule.close()
        if self._marker and len(self._ours.marks) >= FEWEST_STEPS and self._marker.is_optimizer == marker.is_optimizer:
            self._schedule = None
            return
        self._marker, self._meter, self._native, self._ours = marker, meter_for(marker.device), _Side(), _Side()
        self._evidence = Evidence(self._models.device_type, self._models.mode, str(marker))
        self._schedule = self._run()

    def _on_step(self) -> None:
        self._evidence.steps += self._schedule is not None
        try:
            if self._schedule is not None:
                next(self._schedule)
                return
        except StopIteration:
            pass
        except StrictError:
            raise
        except Exception as error:  # the program must go on
            self._evidence.failure = str(error) if isinstance(error, Unavailable) else describe(error)
        self._schedule = None
        self._switch(ours=True)

    def _switch(self, ours: bool) -> None:
        if ours == self._is_ours:
            return
        self._is_ours = ours
        if ours:
            self._reports.append(self._enable())
        else:
            self._left_installed = not is_only_thread()
            disable()
        self._models.switch(ours)

    def _run(self) -> Schedule:
        """The sides take turns if they can, so that drift affects both. The profiler slows all that follows it."""
        self._switch(ours=False)
        for _ in range(NATIVE_WARM_UP):
            yield
        yield from self._turn(self._native)
        while len(self._native.marks) < TIMED:
            if self._can_take_turns():
                yield from self._turn(self._ours)
                if not self._can_take_turns():
                    break
            yield from self._turn(self._native)
        while len(self._ours.marks) < TIMED:
            yield from self._turn(self._ours)
        if threading.current_thread() is threading.main_thread() and not is_profiling():
            yield from self._profile()

    def _can_take_turns(self) -> bool:
        """The overrides cannot be removed beside other threads or ranks, and a capture starts one of tqdm's threads."""
        return self._models.mode != "compile" and is_only_thread()

    def _turn(self, side: _Side) -> Schedule:
        ours, meter = side is self._ours, self._meter
        if ours != self._is_ours:
            meter.wait()  # or the work that one side has queued would hide the other's host time
            if ours and not side.marks:
                yield from self._warm_up()
            else:
                self._switch(ours)
                yield
        if not ours and (self._left_installed or is_enabled()):
            self._note(_OWN_CHANGES if is_enabled() else _LEFT_INSTALLED)
        wanted = len(side.marks) + TURN
        while len(side.marks) < wanted:
            yield from self._time_until_disturbed(side, wanted)
        if (peak := meter.peak_bytes()) is not None:
            side.peaks.append(peak)

    def _time_until_disturbed(self, side: _Side, wanted: int) -> Schedule:
        """A step that captures or compiles is not timed, nor is one under the program's own profiler."""
        finish_compilations()
        self._meter.reset_peak()
        before, start = compilations(), self._meter.mark()
        while len(side.marks) < wanted:
            since = time.perf_counter()
            yield
            end = self._meter.mark()
            if compilations() != before or is_profiling():
                if side is self._ours:
                    self._count_warm_up(since)
                return
            side.marks.append((start, end))
            start = end

    def _warm_up(self) -> Schedule:
        since, backend = time.perf_counter(), choose_backend(self._models.device_type)
        with status("waiting for the C++ launcher's build, which is needed only once"):
            while (launcher := choose_launcher(backend)) is stand_in(backend):
                time.sleep(0.1)
        self._evidence.launcher = launcher.name
        self._switch(ours=True)
        for _ in range(OUR_WARM_UP):
            yield
            self._count_warm_up(since)
            since = time.perf_counter()

    def _count_warm_up(self, since: float) -> None:
        self._evidence.warm_up_steps += 1
        self._evidence.warm_up_seconds += time.perf_counter() - since

    def _profile(self) -> Schedule:
        evidence, before = self._evidence, self._totals()
        evidence.graph_breaks = self._models.graph_breaks()
        self._meter.wait()
        try:
            with profiling(self._models.device_type) as result:
                yield
                self._meter.wait()
            profile = result()
        except Exception as error:
            self._note(f"The profiler failed ({describe(error)}).")
            return
        evidence.device_ms = profile.total_ms
        evidence.unserved = unserved_ops(profile, Report((self._totals() - before).copy))
