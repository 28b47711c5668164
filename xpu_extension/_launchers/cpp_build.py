"""Building the C++ launcher against the installed PyTorch, and caching it on disk."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from .._base.processes import start_helper
from .._base.progress import status

NAME = "xpu_extension_launcher"
SOURCES = Path(__file__).parent.parent / "csrc"
DIGEST_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    """The message is the cause."""


def cache_folder() -> Path:
    if chosen := os.environ.get("XPU_EXTENSION_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "xpu_extension"


def library_path() -> Path:
    """Named after everything that the build depends on, so a cached file is never stale."""
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version, _flags())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return cache_folder() / f"launcher-{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def is_whole(path: Path) -> bool:
    """A library ends with its own digest, since loading a damaged one can kill the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content[-DIGEST_BYTES:] == hashlib.sha256(content[:-DIGEST_BYTES]).digest()


def load_launcher() -> ModuleType:
    """A cached library needs neither a compiler nor a writable folder."""
    path = library_path()
    with contextlib.suppress(ImportError):
        return _import(path)
    try:
        with _locked(path):
            with contextlib.suppress(ImportError):
                return _import(path)  # another process built it meanwhile
            _build(path)
        return _import(path)
    except OSError as error:
        raise BuildError(f"its cache folder cannot be written ({error}); set XPU_EXTENSION_CACHE_DIR") from None
    except ImportError as error:
        raise BuildError(f"it does not load with this PyTorch ({error})") from None


class BackgroundBuild:
    """A process of its own builds the library, and goes on after the program so that the next one finds it.

    Raises `BuildError` or `OSError` if it could not even start.
    """

    def __init__(self) -> None:
        find_compiler()
        self._path = library_path()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._messages = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
        self._process = start_helper(_build_in_helper, stderr=self._messages)

    def is_running(self) -> bool:
        return self._process.poll() is None

    @functools.cached_property
    def failure(self) -> str | None:
        """Once it has ended."""
        with self._messages as file:
            file.seek(0)
            lines = file.read().decode(errors="replace").splitlines()
        if is_whole(self._path):
            return None
        return lines[-1] if lines else f"its build ended with status {self._process.returncode}"


def _build_in_helper() -> int:
    try:
        load_launcher()
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _import(path: Path) -> ModuleType:
    if not is_whole(path):
        raise ImportError(f"{path} is missing or damaged")
    spec = importlib.util.spec_from_file_location(NAME, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops this lock with its holder, so a killed build blocks nobody."""
    import fcntl

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as file:
        # Where a file system has no locks, each process builds for itself.
        with contextlib.suppress(OSError), status("waiting for another process to build the C++ launcher"):
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def _flags() -> list[str]:
    standard = "c++20" if torch.__version__ >= "2.12.0.dev0" else "c++17"
    abi = int(torch.compiled_with_cxx11_abi())
    return [
        "-O2",
        "-DNDEBUG",
        f"-std={standard}",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-plt",
        f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
    ]


def python_headers() -> Path:
    return Path(sysconfig.get_path("include", "posix_prefix"))


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"the C++ compiler {chosen[0]!r} (CXX) was not found" if chosen else "no C++ compiler was found")


def _torch_folders() -> tuple[list[str], list[str]]:
    """Those of its headers and of its libraries, which conda-forge and Linux distributions move."""
    # The import complains of a CUDA toolkit without a GPU, and the launcher needs neither.
    logger = logging.getLogger("torch.utils.cpp_extension")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        from torch.utils import cpp_extension  # slow to import, so only a build does
    except ImportError:  # it needs setuptools, which a slim image may lack
        root = Path(torch.__file__).parent
        return [str(root / "include")], [str(root / "lib")]
    finally:
        logger.disabled = was_disabled
    return cpp_extension.include_paths(), cpp_extension.library_paths()


def _build(path: Path) -> None:
    compiler, (header_folders, library_folders) = find_compiler(), _torch_folders()
    # Not -isystem, which for /usr/include would hide the C library's headers from the C++ library's.
    includes = [f"-I{folder}" for folder in (*header_folders, python_headers())]
    libraries = [*[f"-L{folder}" for folder in library_folders], "-lc10", "-ltorch_cpu", "-ltorch_python"]
    command = [*compiler, *_flags(), *includes, str(SOURCES / "launcher.cpp"), *libraries]
    with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        code, output = _run_compiler([*command, "-o", str(draft)])
        if code or not draft.exists():
            errors = [line for line in output.splitlines() if "error" in line] or output.splitlines()
            raise BuildError(f"the C++ compiler failed with status {code}: {' '.join(errors[:3])}")
        # Only a whole file ever has the final name.
        with draft.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _run_compiler(command: list[str]) -> tuple[int, str]:
    """Its exit status and its messages."""
    start = time.monotonic()
    with (
        status("building the C++ launcher, once") as show,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=1)
                    return process.returncode, output.decode(errors="replace")
                show(f"{time.monotonic() - start:.0f} s of about 40")
        finally:
            process.kill()
