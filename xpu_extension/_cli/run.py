"""Run a script or a module with the overrides on in every thread and child process.

Its arguments, streams and exit status pass through. The report goes to stderr when it ends.
"""

import argparse
import atexit
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from .._compat.torch_startup import defer_until_cuda_starts
from .._runtime.backend import device_type
from .._runtime.selection import registered_name, select
from . import children, report_file, script
from .process import Run, Settings, own_rank

_ENABLE_OPTIONS = "include", "exclude", "device", "strict", "check", "background"


class _Ops(argparse.Action):
    """Adds to a list of ops, and notes that it was the last to be given."""

    def __call__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, text: Any, flag: Any = None
    ) -> None:
        setattr(options, self.dest, [*(getattr(options, self.dest) or []), text])
        options.last_list = parser, flag, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    parser.set_defaults(mode="block", last_list=None)
    modes = parser.add_mutually_exclusive_group()
    for mode in "fuse", "compile":
        purpose = f"also {mode} the program's outermost models"
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, default="block", help=purpose)
    parser.add_argument("--compare", action="store_true", help="time some steps natively and some our way")
    parser.add_argument("--report", metavar="FILE", help="also write the report, and any verdict, as JSON")
    for flag, purpose in ("--include", "serve only these ops"), ("--exclude", "leave these ops to PyTorch"):
        parser.add_argument(flag, action=_Ops, metavar="OP,...", help=purpose)
    parser.add_argument("--device", help="the type of device to serve; cpu uses Triton's interpreter")
    parser.add_argument("--strict", action="store_true", help="raise an error when a valid call is unsupported")
    parser.add_argument("--check", action="store_true", help="also run each served call natively, and compare")
    parser.add_argument("--background", action="store_true", help="use PyTorch's kernels until ours are compiled")
    parser.add_argument("--quiet", action="store_true", help="print no report, unless --check finds a mismatch")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it is its own")


def main(options: argparse.Namespace) -> int:
    while _continues_a_list(options):
        parser, flag, _ = options.last_list
        parser.parse_args([flag, *options.program], options)
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if options.compare and options.check:
        options.error("--check runs each call twice, so --compare could not time it. Use one at a time.")
    try:
        select(options.include, options.exclude)
        device = device_type(options.device)
        report = None if options.report is None else str(report_file.check(options.report))
    except (ValueError, OSError) as error:
        options.error(str(error))
    if not words:
        options.error("name a script, or a module after -m")
    command = None if options.module else _command(words[0])
    try:
        program = command or (script.find_module if options.module else script.find_script)(words[0])
    except OSError as error:
        options.error(f"can't open file {words[0]!r}: {error.strerror}")
    if report and not own_rank():
        report_file.clear(Path(report))
    if Run.inherited is not None:
        Run.inherited.cancel()

    waits = device in (None, "cuda") and defer_until_cuda_starts(lambda: run.start())
    served = "cuda" if waits else device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    enable_options = {name: getattr(options, name) for name in _ENABLE_OPTIONS}
    settings = Settings(enable_options, served, options.quiet, options.mode, options.compare, report)
    run = Run(settings, is_launcher=command is not None)
    if not waits:
        run.start()
    # Exit handlers run last to first, after the program's threads have ended.
    atexit.register(children.pass_on(dataclasses.asdict(settings)))
    atexit.register(run.finish)
    script.become(program, words[1:])
    return 0


def _command(name: str) -> script.Program | None:
    """A script of that name comes first, but not a mere folder, such as one of configurations named accelerate."""
    is_script = os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))
    return None if is_script else script.find_command(name)


def _continues_a_list(options: argparse.Namespace) -> bool:
    """The shell cuts `--exclude add, mul` at the space, and the rest then looks like the program."""
    if options.last_list is None or options.module or not options.program:
        return False
    word = options.program[0]
    if word.startswith("-") or word.endswith(".py") or os.sep in word or os.path.exists(word) or _command(word):
        return False
    return options.last_list[2].rstrip().endswith(",") or "," in word or registered_name(word) is not None
