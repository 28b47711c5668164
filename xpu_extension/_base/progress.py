"""A line on the terminal that says what long work is going on, and is erased when the work ends."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

_PROCESS = os.getpid()


@contextlib.contextmanager
def status(text: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that adds how far the work is. Prints nothing if stderr is no terminal, or in a forked child."""
    _draw(f"xpu_extension: {text}")
    try:
        yield lambda detail: _draw(f"xpu_extension: {text}, {detail}")
    finally:
        _draw("")


def _draw(line: str) -> None:
    stream = sys.stderr
    # A program may have closed its stderr, or replaced it with anything.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if stream.isatty() and os.getpid() == _PROCESS and os.environ.get("TERM") != "dumb":
            columns = os.get_terminal_size(stream.fileno()).columns or 80
            stream.write(f"\r{line[: columns - 1]}\x1b[K")
            stream.flush()
