"""Helper threads."""

import contextlib
import threading
from collections.abc import Callable

_this_thread = threading.local()


class Helper(threading.Thread):
    """It runs no op on a device, and a program does not wait for it at exit."""

    def run(self) -> None:
        _this_thread.is_helper = True
        super().run()


def in_helper(function: Callable[..., object], *args: object) -> bool:
    """False if no thread can be started, as while Python shuts down."""
    with contextlib.suppress(RuntimeError):
        Helper(target=function, args=args, name="xpu_extension", daemon=True).start()
        return True
    return False


def is_helper() -> bool:
    """`current_thread` would enrol an autograd thread for good, and the overrides could then never be removed."""
    return getattr(_this_thread, "is_helper", False)
