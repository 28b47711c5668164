"""One process's part in `run`: turning our way on, and reporting at its end."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import warnings
from pathlib import Path
from typing import Any, ClassVar

from .._compat.torch_startup import defer_until_device_starts
from .._compat.torch_watching import is_loader_worker
from .._dispatch.api import disable, enable
from .._runtime.report import Report, as_json
from .._tools.models import Mode, Models
from .._tools.trial import Trial
from .._tools.verdict import Verdict
from . import children, report_file


@dataclasses.dataclass
class Settings:
    """Children get them as JSON."""

    options: dict[str, Any]
    """Those of `enable`."""
    served: str
    """The type of device."""
    quiet: bool = False
    mode: Mode = "block"
    compare: bool = False
    report: str | None = None


def own_rank() -> int | None:
    """Lightning's own launcher sets only the local one."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else None


def join_parent() -> None:
    """Called in a process that the program started, at the end of its import of PyTorch."""
    if Run.inherited is not None or (inherited := children.inherited()) is None:
        return
    settings = Settings(**inherited)
    run = Run.inherited = _ChildRun(settings)
    atexit.register(run.finish)
    # The parent's device, or a child that is shown no GPU would take to the interpreter.
    if settings.served != "cpu":
        defer_until_device_starts(settings.served, run.start)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has given them
        run.start()


class Run:
    """It notes the process, the rank and stderr before the program can change them."""

    inherited: ClassVar[Run | None] = None
    """The one that this process took from its parent."""

    def __init__(self, settings: Settings, is_launcher: bool = False) -> None:
        """A launcher such as `torchrun` prints nothing unless it did work, so that its ranks have the last word."""
        self._is_launcher = is_launcher
        self._settings, self._process, self._stream = settings, os.getpid(), sys.stderr
        self._report = Report(note="This process never used the GPU. The processes that it starts are not counted.")
        self._rank, ranks = own_rank(), os.environ.get("WORLD_SIZE")
        self._title = "xpu_extension" + (f", rank {self._rank} of {ranks}" if self._rank is not None and ranks else "")
        self._models = Models(settings.served, settings.mode)
        self._trial: Trial | None = None
        self._cancelled = False

    def start(self) -> None:
        if self._cancelled:
            return
        # A forked child prints nothing, so it has no use for a trial.
        if self._settings.compare and os.getpid() == self._process:
            self._trial = Trial(self._models, self._enable)
            self._report = self._trial.report
        else:
            self._report = self._enable()
            self._models.switch(True)
        if self._trial or self._settings.mode != "block":
            self._models.watch()

    def _enable(self) -> Report:
        return enable(**self._settings.options)

    def cancel(self) -> None:
        self._cancelled = True
        self._stop_watching()
        disable()

    def _stop_watching(self) -> None:
        self._models.stop()
        if self._trial:
            self._trial.steps.stop()

    def finish(self) -> None:
        if os.getpid() != self._process or self._cancelled:
            return
        self._stop_watching()
        verdict = self._trial.verdict() if self._trial else None
        did_work = bool(self._report.hits or self._report.fallbacks or (verdict and verdict.step))
        if not (self._report.mismatches or self._has_news(did_work)):
            return
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        is_quiet = self._settings.quiet or (self._is_launcher and not did_work)
        is_shown = not is_quiet or bool(self._report.mismatches)
        parts = [str(self._report), *self._model_lines(did_work), *([f"\n{verdict}"] if verdict else [])] * is_shown
        if self._settings.report:
            try:
                path = report_file.write(Path(self._settings.report), self._json(verdict), self._rank, did_work)
                parts += [f"The report is in {path}"] * (is_shown and path is not None)
            except OSError as error:
                parts.append(f"The report could not be written: {error}")
        with contextlib.suppress(AttributeError, OSError, ValueError):
            # In one piece, so that the ranks' tables do not interleave.
            self._stream.write("\n".join(["", f"{self._title}:", *parts, ""]) if parts else "")
            self._stream.flush()

    def _has_news(self, did_work: bool) -> bool:
        return True

    def _model_lines(self, did_work: bool) -> list[str]:
        outcomes, mode = self._models.outcomes, self._settings.mode
        if mode != "block" and did_work and not outcomes:
            return [f"No model was {mode}d: none with parameters on the device was called with the overrides on."]
        return [f"{name}: {outcome}" + f" ({count})" * (count > 1) for (name, outcome), count in outcomes.items()]

    def _json(self, verdict: Verdict | None) -> dict[str, Any]:
        outcomes = self._models.outcomes.items()
        return {
            "rank": self._rank,
            **as_json(self._report),
            "models": [{"class": name, "outcome": outcome, "count": count} for (name, outcome), count in outcomes],
            "verdict": verdict and dataclasses.asdict(verdict),
        }


class _ChildRun(Run):
    """Helpers and data loaders far outnumber ranks, so it reports only if it did a share of the work."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._title += f", process {self._process}"
        self._stream = sys.__stderr__ or sys.stderr  # programs redirect stderr around noisy imports

    def _has_news(self, did_work: bool) -> bool:
        return did_work and not is_loader_worker()
