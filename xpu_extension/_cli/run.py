"""Run a script or a module with the overrides on in every thread and child process.

Its arguments, streams and exit status pass through. The report goes to stderr when it ends.
"""

import argparse
import atexit
import contextlib
import os
import sys
import warnings
from typing import Any, ClassVar

import torch

from .._compat.torch_startup import defer_until_cuda_starts, defer_until_device_starts
from .._dispatch.api import disable, enable
from .._runtime.backend import device_type
from .._runtime.report import Report
from .._runtime.selection import select
from . import children, script

_ENABLE_OPTIONS = "include", "exclude", "device", "strict", "check", "background"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    for flag, purpose in ("--include", "serve only these ops"), ("--exclude", "leave these ops to PyTorch"):
        parser.add_argument(flag, action="extend", type=_names, metavar="OP,...", help=purpose)
    parser.add_argument("--device", help="the type of device to serve; cpu uses Triton's interpreter")
    parser.add_argument("--strict", action="store_true", help="raise an error when a valid call is unsupported")
    parser.add_argument("--check", action="store_true", help="also run each served call natively, and compare")
    parser.add_argument("--background", action="store_true", help="use PyTorch's kernels until ours are compiled")
    parser.add_argument("--quiet", action="store_true", help="print no report, unless --check finds a mismatch")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it is its own")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def main(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        options.error("name a script, or a module after -m")
    try:
        program = script.find_module(words[0]) if options.module else script.find_script(words[0])
    except OSError as error:
        options.error(f"can't open file {words[0]!r}: {error.strerror}")
    try:
        select(options.include, options.exclude)
        device = device_type(options.device)
    except ValueError as error:
        options.error(str(error))
    if _Run.inherited is not None:
        _Run.inherited.cancel()
    run = _Run({name: getattr(options, name) for name in _ENABLE_OPTIONS}, options.quiet)
    if device in (None, "cuda") and defer_until_cuda_starts(run.start):
        served = "cuda"
    else:
        run.start()
        served = device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    # Exit handlers run last to first, after the program's threads have ended.
    atexit.register(children.pass_on({"options": run.options, "quiet": options.quiet, "served": served}))
    atexit.register(run.print_report)
    script.become(program, words[1:])
    return 0


def join_parent() -> None:
    """Called in a process that the program started, at the end of its import of PyTorch."""
    if _Run.inherited is not None or (settings := children.inherited()) is None:
        return
    run = _Run.inherited = _ChildRun(settings["options"], settings["quiet"])
    atexit.register(run.print_report)
    # The parent's device, or a child that is shown no GPU would take to the interpreter.
    if settings["served"] != "cpu":
        defer_until_device_starts(settings["served"], run.start)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has given them
        run.start()


class _Run:
    """It notes the process, the rank and stderr before the program can change them."""

    inherited: ClassVar["_Run | None"] = None
    """The one that this process took from its parent."""

    def __init__(self, options: dict[str, Any], quiet: bool) -> None:
        self.options, self._quiet, self._process, self._stream = options, quiet, os.getpid(), sys.stderr
        self._report = Report(note="This process never used the GPU. The processes that it starts are not counted.")
        rank, ranks = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        self._title = f"xpu_extension, rank {rank} of {ranks}" if rank and ranks else "xpu_extension"
        self._cancelled = False

    def start(self) -> None:
        if not self._cancelled:
            self._report = enable(**self.options)

    def cancel(self) -> None:
        self._cancelled = True
        disable()

    def _has_news(self) -> bool:
        return not self._quiet

    def print_report(self) -> None:
        if os.getpid() != self._process or self._cancelled or not (self._report.mismatches or self._has_news()):
            return
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            # In one piece, so that the ranks' tables do not interleave.
            self._stream.write(f"\n{self._title}:\n{self._report}\n")
            self._stream.flush()


class _ChildRun(_Run):
    """Helpers and data loaders far outnumber ranks, so it reports only if it did a share of the work."""

    def __init__(self, options: dict[str, Any], quiet: bool) -> None:
        super().__init__(options, quiet)
        self._title += f", process {self._process}"
        self._stream = sys.__stderr__ or sys.stderr  # programs redirect stderr around noisy imports

    def _has_news(self) -> bool:
        counted = bool(self._report.hits or self._report.fallbacks)
        return counted and not self._quiet and torch.utils.data.get_worker_info() is None
