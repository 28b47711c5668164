"""Helper processes."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

_CALL = "import sys; sys.path[:] = sys.argv[2:]; import pkgutil; sys.exit(pkgutil.resolve_name(sys.argv[1])())"


def start_helper(function: Callable[[], int | None], **streams: Any) -> subprocess.Popen[bytes]:
    """Call a module's function in a new interpreter, which shares neither the program's streams nor its Ctrl-C.

    `multiprocessing` would run the program's main module again, and wait for the helper at exit.
    """
    command = [sys.executable, "-c", _CALL, f"{function.__module__}:{function.__name__}", *map(str, sys.path)]
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(command, start_new_session=True, **silent | streams)
