"""Helper threads."""

import contextlib
import threading
from collections.abc import Callable


class Helper(threading.Thread):
    """It runs no op on a device, and a program does not wait for it at exit."""


def in_helper(function: Callable[..., object], *args: object) -> Helper | None:
    """Returns None if no thread can be started, as while Python shuts down."""
    with contextlib.suppress(RuntimeError):
        (helper := Helper(target=function, args=args, name="xpu_extension", daemon=True)).start()
        return helper
    return None


def is_helper() -> bool:
    return type(threading.current_thread()) is Helper
