"""The file that `run --report` writes, which several processes may share the name of."""

import json
import os
from pathlib import Path
from typing import Any


def check(name: str) -> Path:
    """Where it will be, whatever folder the program changes to. Raises `ValueError` unless it can safely be written."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_dir() or name.endswith(os.sep):
        raise ValueError(f"--report takes the name of a file, and {name!r} is a folder")
    if _is_stream(path):
        return path
    path = path.resolve()
    if not path.parent.is_dir():
        raise ValueError(f"--report: there is no folder {str(path.parent)!r}")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.R_OK | os.W_OK)):
        raise ValueError(f"--report: {name!r} cannot be written")
    if not _is_replaceable(path):
        raise ValueError(f"--report would overwrite {name!r}, which is no report. Name the JSON file after --report.")
    return path


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, even where that leads to a file."""
    return path.is_relative_to("/dev/fd") or path.parent == Path("/dev") or (path.exists() and not path.is_file())


def _is_replaceable(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        return True
    return not start or b"".join(start.split()).startswith(b'{"xpu_extension":')


def clear(path: Path) -> None:
    """Removes an earlier run's, so that the first process of this one to end can take the name."""
    if not _is_stream(path):
        path.unlink(missing_ok=True)


def write(path: Path, content: dict[str, Any], rank: int | None, did_work: bool) -> Path | None:
    """Returns where. A rank other than 0 adds its number to the name, and a process that finds it taken its id.

    A process that did no work, such as a launcher, writes only if no other has.
    """
    from .. import __version__

    text = json.dumps({"xpu_extension": __version__, **content}, indent=2) + "\n"
    if _is_stream(path):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
        return path
    if rank:
        path = path.with_stem(f"{path.stem}.rank{rank}")
        if _is_replaceable(path):
            clear(path)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        if not did_work:
            return None
        path = path.with_stem(f"{path.stem}.process{os.getpid()}")
        path.write_text(text, encoding="utf-8")
    return path
