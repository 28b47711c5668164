"""Write each compiler stage of an op's or a compiled model's kernels, which needs no GPU.

Plans a typical call, compiles its kernels for the target, and prints their warps, registers, spills and shared memory.
"""

import argparse
import functools
import importlib
import os
import re
import sys
from pathlib import Path

import torch

from .._base.errors import describe
from .script import Program, become, find_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op",
        metavar="OP",
        help="a name from registered_ops(), which covers its backward, or a SCRIPT.py that runs a compiled model",
    )
    parser.add_argument("--target", required=True, help="sm_80, sm_90, sm_100 or gfx942")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="other files in it are kept")
    parser.add_argument("--shape", type=_shape, help="of the main input, such as 4096x1024; the default suits the op")
    parser.add_argument("--dtype", type=_dtype, default=torch.bfloat16, help="of the main input; default: bfloat16")
    parser.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="one that registers your ops"
    )


def main(options: argparse.Namespace) -> int:
    from .._runtime.selection import _resolve
    from .._tools.offline.dump import DumpError, dump, dump_graphs
    from ..ops import OPS
    from ..ops.core.targets import TARGETS

    if options.target not in TARGETS:
        options.error(f"unknown target {options.target!r}. Choose from {', '.join(TARGETS)}.")
    if options.modules:
        sys.path.insert(0, os.getcwd())  # as `python -m` does and a console command does not
    for module in options.modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            options.error(f"cannot import {module} ({describe(error)})")
    try:
        if options.op.lower().endswith(".py"):
            run = functools.partial(_run_to_its_end, find_script(options.op))
            write = functools.partial(dump_graphs, Path(options.op).stem, run, options.target)
        else:
            overloads = _resolve(options.op, "OP")
            ops = [op for overload, op in OPS.items() if overload in overloads]
            write = functools.partial(dump, options.op, ops, options.target, options.shape, options.dtype)
    except (ValueError, OSError) as error:
        options.error(str(error))
    try:
        print(write(options.out.resolve()))
    except (DumpError, OSError) as error:
        print(f"xpu_extension: {error}", file=sys.stderr)
        return 1
    return 0


def _run_to_its_end(program: Program) -> None:
    try:
        become(program, [])
    except SystemExit as end:
        if end.code:
            raise


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x,][1-9][0-9]*)*", text):
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 4096x1024, not {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def _dtype(text: str) -> torch.dtype:
    name = text.removeprefix("torch.").replace("bf16", "bfloat16").replace("fp", "float")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise argparse.ArgumentTypeError(f"expected a dtype such as bfloat16, float32 or int64, not {text!r}")
    return dtype
