"""Running a user's program in this process as `python` would run it."""

import atexit
import builtins
import contextlib
import functools
import importlib.metadata
import io
import os
import pkgutil
import runpy
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

# What `python -m` calls. The public `run_module` takes `__main__` and `sys.argv` away again when the module returns,
# while its threads and exit handlers still need them.
_run_as_main: Callable[..., Any] = runpy._run_module_as_main  # type: ignore[attr-defined]


class Program(NamedTuple):
    name: str
    """The first of `sys.argv`."""
    folder: str
    """The first of `sys.path`."""
    start: Callable[[dict[str, Any]], object]
    """Takes the globals of `__main__`."""
    needs_folder: bool = False
    """Whether the folder is searched even under `python -P`."""


def find_module(name: str) -> Program:
    return Program("-m", os.getcwd(), lambda namespace: _run_as_main(name))


def find_command(name: str) -> Program | None:
    """A command that a package of this interpreter has installed, such as `torchrun`."""
    for command in importlib.metadata.entry_points(group="console_scripts", name=name):
        folder = sysconfig.get_path("scripts")
        return Program(os.path.join(folder, name), folder, functools.partial(_call, command))
    return None


def _call(command: importlib.metadata.EntryPoint, namespace: dict[str, Any]) -> None:
    sys.exit(command.load()())


def find_script(name: str) -> Program:
    """A file, a folder or archive with a `__main__.py`, or "-" for stdin. Raises `OSError` if it cannot be read."""
    if name == "-":
        return Program(name, "", lambda namespace: _execute(sys.stdin.buffer.read(), "<stdin>", namespace))
    path = os.path.join(os.getcwd(), name)
    if pkgutil.get_importer(path) is not None:
        return Program(name, path, lambda namespace: _run_as_main("__main__", alter_argv=False), needs_folder=True)
    with io.open_code(path) as file:
        source = file.read()
    return Program(name, os.path.dirname(os.path.realpath(path)), lambda namespace: _execute(source, path, namespace))


def _execute(source: bytes, path: str, namespace: dict[str, Any]) -> None:
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True), namespace)


def become(program: Program, arguments: Sequence[str]) -> None:
    """The program keeps `__main__`, `sys.argv` and `sys.path` for the rest of the process."""
    sys.argv[:] = [program.name, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = program.folder
    elif program.needs_folder:
        sys.path.insert(0, program.folder)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        program.start(vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        # Python itself reports it, and so ends with the right status, which after Ctrl-C is a signal.
        _hide_our_frames(error)
        if isinstance(error, KeyboardInterrupt):
            atexit.register(_recall_interrupt)
        raise


def _recall_interrupt() -> None:
    """Python forgets the interrupt when any later code evaluates a string, as a thread that compiles a kernel does."""
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _hide_our_frames(error: BaseException) -> None:
    hook, frames = sys.excepthook, error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next

    def report(kind: type[BaseException], value: BaseException, traceback: Any) -> None:
        sys.excepthook = hook
        traceback = frames if value is error else traceback
        hook(kind, value.with_traceback(traceback), traceback)

    sys.excepthook = report
