"""Run a script or a module with the overrides on in every thread.

Its arguments, streams and exit status pass through. The report goes to stderr when it ends.
"""

import argparse
import atexit
import contextlib
import os
import sys

from .. import _program
from .._api import enable
from .._backend import device_type
from .._private.torch_startup import defer_until_cuda_starts
from .._report import Report
from .._selection import select


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    for flag, purpose in ("--include", "serve only these ops"), ("--exclude", "leave these ops to PyTorch"):
        parser.add_argument(flag, action="extend", type=_names, metavar="OP,...", help=purpose)
    parser.add_argument("--device", help="the type of device to serve; cpu uses Triton's interpreter")
    parser.add_argument("--strict", action="store_true", help="raise an error when a valid call is unsupported")
    parser.add_argument("--check", action="store_true", help="also run each served call natively, and compare")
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
        program = _program.find_module(words[0]) if options.module else _program.find_script(words[0])
    except OSError as error:
        options.error(f"can't open file {words[0]!r}: {error.strerror}")
    try:
        select(options.include, options.exclude)
        device = device_type(options.device)
    except ValueError as error:
        options.error(str(error))
    run = _Run(options)
    if device not in (None, "cuda") or not defer_until_cuda_starts(run.start):
        run.start()
    # Exit handlers run last to first, after the program's threads have ended.
    atexit.register(run.print_report)
    _program.become(program, words[1:])
    return 0


class _Run:
    """It notes the process, the rank and stderr before the program can change them."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._process, self._stream = options, os.getpid(), sys.stderr
        self._report = Report(note="This process never used the GPU. The processes that it starts are not counted.")
        rank, ranks = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        self._title = f"xpu_extension, rank {rank} of {ranks}" if rank and ranks else "xpu_extension"

    def start(self) -> None:
        names = "include", "exclude", "device", "strict", "check"
        self._report = enable(**{name: getattr(self._options, name) for name in names})

    def print_report(self) -> None:
        if os.getpid() != self._process or (self._options.quiet and not self._report.mismatches):
            return
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            # In one piece, so that the ranks' tables do not interleave.
            self._stream.write(f"\n{self._title}:\n{self._report}\n")
            self._stream.flush()
