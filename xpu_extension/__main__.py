"""The command line."""

import argparse
import sys

from ._demo import demo


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m xpu_extension", description="Triton kernels for PyTorch code.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="train a small transformer with and without the overrides").set_defaults(run=demo)
    return parser.parse_args().run()


if __name__ == "__main__":
    sys.exit(main())
