"""Build the C++ launcher now, which needs no GPU."""

import argparse
import sys

from .._launchers.cpp_build import BuildError, load_launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints the library's path. CXX chooses the compiler, and XPU_EXTENSION_CACHE_DIR the folder."


def main(options: argparse.Namespace) -> int:
    try:
        print(load_launcher().__file__)
    except BuildError as error:
        print(f"xpu_extension: the C++ launcher is unavailable: {error}", file=sys.stderr)
        return 1
    return 0
