"""Running under a chosen launcher. Without a GPU the C++ one gets a stub for the CUDA driver."""

import contextlib
import ctypes
import functools
import os
import struct
import time
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from unittest import mock

import pytest

from xpu_extension._compat.torch_api import hide_from_dynamo
from xpu_extension._compat.triton_interpreter import interpret
from xpu_extension._dispatch import registration as _registration
from xpu_extension._launchers import choice
from xpu_extension._launchers.cpp import CppLauncher
from xpu_extension._launchers.cpp_build import BuildError, load_launcher
from xpu_extension._launchers.cuda_driver import Function, addresses_of
from xpu_extension._runtime.backend import choose_backend
from xpu_extension.ops.core.variant import kinds

NAMES = ("python", "cpp")
FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}  # and "Q" for a pointer


class InterpreterDriver:
    """Unpacks each launch as the driver would, by the kernel's own types, and hands it to `run`."""

    def __init__(self, run=interpret):
        self.run, self.variants = run, []
        self.error = ctypes.create_string_buffer(4096)
        self._callbacks = (
            CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)(self._launch),
            CFUNCTYPE(c_int, c_int, c_void_p)(lambda device, stream: 0),
            CFUNCTYPE(c_int, c_void_p)(lambda context: 0),
            CFUNCTYPE(c_int, c_void_p)(lambda context: 0),
            CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(self._error_string),
        )
        self.addresses = addresses_of(*self._callbacks)
        self.function = functools.cache(self._function)

    def context(self, index):
        return 1

    def _function(self, variant, index):
        self.variants.append(variant)
        return Function(self.variants.index(variant) + 1, 32 * variant.warps, 0)

    @hide_from_dynamo
    def _launch(self, handle, x, y, z, threads, _y, _z, shared, stream, parameters, extra):
        try:
            variant = self.variants[handle - 1]
            assert threads == 32 * variant.warps
            formats = [FORMATS.get(kind.type, "Q") for kind in kinds(variant)] + ["Q", "Q"]
            words = [struct.unpack_from(code, ctypes.string_at(parameters[i], 8))[0] for i, code in enumerate(formats)]
            assert words[-2:] == [0, 0], "Triton's two scratch pointers"
            self.run(variant, (x, y, z), words[:-2])
        except BaseException:
            self.error.value = traceback.format_exc()[-4000:].encode()
            return 1
        return 0

    def _error_string(self, error, text):
        text[0] = ctypes.addressof(self.error)
        return 0


def wait_for(condition):
    """The limit only keeps a failure from hanging the suite."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def built_launcher():
    try:
        return load_launcher()
    except BuildError as error:
        if "no C++ compiler" in str(error) and not os.environ.get("CI"):
            pytest.skip(str(error))
        raise


def new_launcher(name, device_type, driver=None):
    """With plans and counts of its own."""
    backend = choose_backend(device_type)
    if name == "python":
        launcher = choice._python_launcher.__wrapped__(backend)
        launcher.screens = True  # so that every plan runs under both
        return launcher
    if device_type == "cpu":
        return CppLauncher(backend, built_launcher(), driver or InterpreterDriver())
    launcher = choice._cpp_launcher.__wrapped__(backend)
    if isinstance(launcher, str) and "NVIDIA GPUs only" in launcher:
        pytest.skip(launcher)
    assert not isinstance(launcher, str), launcher
    return launcher


shared_launcher = functools.cache(new_launcher)


@contextlib.contextmanager
def using(launcher):
    """Blocks opened inside for its device run on `launcher`."""

    def choose(backend, strict=False):
        return launcher if backend is launcher.backend else choice.choose_launcher(backend, strict)

    unregister()
    try:
        with mock.patch.object(_registration, "choose_launcher", choose):
            yield launcher
    finally:
        unregister()


def unregister():
    """The overrides stay installed while other threads live, but those of the test runner run no ops."""
    while _registration._registrations:
        _, registration = _registration._registrations.popitem()
        assert not registration.users
        _registration._destroy(registration.libraries)
    while _registration._standalone:
        _registration._destroy(_registration._standalone.popitem()[1].libraries)
