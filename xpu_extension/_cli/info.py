"""Show versions, the device, the launcher, caches and ops, and what to do about anything missing."""

import argparse
import os
import platform
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from .. import __version__
from .._base.errors import describe
from .._launchers import cpp_build
from .._launchers.choice import VARIABLE, cpp_obstacle
from .._runtime.backend import Backend, Unavailable, choose_backend


class _Fact(NamedTuple):
    topic: str
    state: str
    advice: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It does not build the launcher, and its exit status is 0 whatever is missing."


def main(options: argparse.Namespace) -> int:
    facts = [*_versions(), *_device(), *_caches(), _ops()]
    width = max(len(fact.topic) for fact in facts) + 2
    for fact in facts:
        print(f"{fact.topic:<{width}}" + fact.state.replace("\n", "\n" + " " * width))
    if advice := [f"- {fact.advice}" for fact in facts if fact.advice]:
        print("\nWhat to do:", *advice, sep="\n")
    return 0


def _versions() -> Iterator[_Fact]:
    from ..ops.core.language import IMPORT_ERROR, MissingSource

    yield _Fact("xpu_extension", __version__)
    yield _Fact("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _Fact("PyTorch", torch.__version__)
    if IMPORT_ERROR is None or isinstance(IMPORT_ERROR, MissingSource):
        import triton

        advice = "Ship the package with its .py files, and not as bytecode alone." if IMPORT_ERROR else ""
        yield _Fact("Triton", triton.__version__, advice)
    else:
        advice = "Install Triton, which needs Linux: pip install triton, or the build from your accelerator's vendor."
        yield _Fact("Triton", f"cannot be imported ({describe(IMPORT_ERROR)})", advice)


def _device() -> Iterator[_Fact]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        yield _accelerator(accelerator)
    elif torch.accelerator.current_accelerator() is None:
        yield _Fact("device", "no GPU", "This PyTorch is built for the CPU only. For speed, install a GPU build.")
    else:
        yield _Fact("device", "no GPU", "PyTorch finds no GPU. Check the driver, and CUDA_VISIBLE_DEVICES.")
    try:
        backend = choose_backend("cpu" if accelerator is None else None)
    except Unavailable as cause:
        yield _Fact("kernels", cause.consequence, "" if accelerator is None else _driver_advice())
        return
    yield _Fact(
        "kernels", "interpreted, which is for checking and not for speed" if backend.interpreted else "compiled"
    )
    yield _launcher(backend)


def _accelerator(device: torch.device) -> _Fact:
    try:
        name = torch.get_device_module(device).get_device_name()
    except Exception as error:
        name = f"no name ({describe(error)})"
    return _Fact("device", f"{device.type}: {name}, {torch.accelerator.device_count()} visible")


def _driver_advice() -> str:
    from ..ops.core.language import IMPORT_ERROR

    if IMPORT_ERROR is not None:
        return ""
    if "TRITON_INTERPRET" in os.environ:
        return "Unset TRITON_INTERPRET."
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc, or set CC."
    return _headers_advice() or "Use the Triton that was released with this PyTorch for this device."


def _headers_advice() -> str:
    found = (cpp_build.python_headers() / "Python.h").exists()
    return "" if found else "Install Python's headers, which are python3-dev on Debian."


def _launcher(backend: Backend) -> _Fact:
    forced = os.environ.get(VARIABLE) or None
    if forced not in (None, "python", "cpp"):
        return _Fact("launcher", f"none, since {VARIABLE} is {forced!r}", f"Unset {VARIABLE}, or use python or cpp.")
    if backend.interpreted:
        return _Fact("launcher", "Python")
    if forced == "python":
        return _Fact("launcher", f"Python, chosen by {VARIABLE}")
    if obstacle := cpp_obstacle():
        return _Fact("launcher", f"Python, and not C++: {obstacle}")
    if cpp_build.is_whole(cpp_build.library_path()):
        return _Fact("launcher", "C++, built")
    try:
        cpp_build.find_compiler()
    except cpp_build.BuildError as cause:
        return _Fact("launcher", f"Python, since {cause}", "For the faster C++ launcher, install g++ or set CXX.")
    advice = "The first use builds the launcher in the background. To do it now: xpu-extension build"
    return _Fact("launcher", "C++, not built yet", _headers_advice() or advice)


def _caches() -> Iterator[_Fact]:
    from ..ops.core.language import IMPORT_ERROR

    yield _cache("launcher cache", cpp_build.cache_folder(), "XPU_EXTENSION_CACHE_DIR")
    if IMPORT_ERROR is None:
        from .._compat.triton_api import cache_folder

        yield _cache("kernel cache", cache_folder(), "TRITON_CACHE_DIR")


def _cache(topic: str, folder: Path, variable: str) -> _Fact:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return _Fact(topic, str(folder))
    return _Fact(topic, f"{folder} (not writable)", f"To add to the {topic}, set {variable} to a writable folder.")


def _ops() -> _Fact:
    from ..ops import OPS

    names = sorted({(*op.names, op.overload)[0] for op in OPS.values()})
    return _Fact("ops", textwrap.fill(f"{len(OPS)} overloads of {', '.join(names)}", 80))
