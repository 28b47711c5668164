"""The command line."""

import argparse
import sys

from ._demo import demo
from ._launchers.cpp_build import BuildError, load_launcher


def build() -> int:
    try:
        print(load_launcher().__file__)
    except BuildError as error:
        print(f"xpu_extension: the C++ launcher is unavailable: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m xpu_extension", description="Triton kernels for PyTorch code.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="train a small transformer with and without the overrides").set_defaults(run=demo)
    commands.add_parser("build", help="build the C++ launcher now, which needs no GPU").set_defaults(run=build)
    return parser.parse_args().run()


if __name__ == "__main__":
    sys.exit(main())
