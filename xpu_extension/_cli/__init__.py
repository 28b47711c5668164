"""One module for each command: a docstring that is its help, `add_arguments(parser)` and `main(options) -> int`.

All are imported for `--help`, so they import Triton only inside `main`.
"""
