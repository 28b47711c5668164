"""Runs a function in a new interpreter, for what depends on the state of the whole process."""

import inspect
import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap

ROOT = pathlib.Path(__file__).parents[2]
HANG_SECONDS = 500


def run_in_fresh_process(function, *args, **environment):
    """Call `function(*args)` there, assert that it succeeds, and return what it printed to either stream.

    Only the function's own source is sent, so it imports what it needs. A variable given as None is unset.
    """
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, **environment}
    with tempfile.TemporaryDirectory() as directory:
        script = pathlib.Path(directory, "script.py")
        script.write_text(f"{textwrap.dedent(inspect.getsource(function))}\n{function.__name__}(*{args!r})\n")
        process = subprocess.run(
            [sys.executable, script],
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=HANG_SECONDS,
        )
    assert process.returncode == 0, process.stdout
    return process.stdout
