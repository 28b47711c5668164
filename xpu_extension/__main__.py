"""The command line."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = [
    "run",
    "info",
    "demo",
    "build",
    "dump",
]
"""Modules of `_cli`, in the order of the help."""


def make_parser() -> argparse.ArgumentParser:
    # An abbreviation could match an argument that is meant for the user's script.
    parser = argparse.ArgumentParser(
        prog="xpu-extension", description="Triton kernels for PyTorch code.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__package__}._cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(main=module.main, error=command.error)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """A command rejects bad input with `options.error(message)`."""
    options = make_parser().parse_args(arguments)
    return options.main(options)


if __name__ == "__main__":
    sys.exit(main())
