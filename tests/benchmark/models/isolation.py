"""A fresh process for each measurement, forked from a server that has done the slow imports and left CUDA alone."""

import functools
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from unittest import mock

import torch

from tests.benchmark.results import describe


@functools.cache
def start_server():
    """Returns at once, so call it early: the server's imports then overlap with the caller's own work."""
    forkserver.set_forkserver_preload(["tests.benchmark.models.measurements"])
    # Otherwise a library that asks whether CUDA is available starts the driver, which does not survive a fork.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.ensure_running()


def in_fresh_process(function: Callable[..., dict], *args, seconds: float) -> dict:
    """What the top-level `function` returns, or {"error": reason}. A calling script needs a `__main__` guard."""
    return _run(_start_method(), function, args, seconds)


@functools.cache
def _start_method() -> str:
    start_server()
    failure = _run("forkserver", _start_cuda, (), seconds=120).get("error")
    if failure:
        print(f"A forked process cannot use the GPU, so each one will do its own imports: {failure}", flush=True)
    return "spawn" if failure else "forkserver"


def _start_cuda() -> dict:
    if torch.cuda.is_available():
        torch.cuda.init()
    return {}


def _run(method, function, args, seconds):
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, function, args))
    with receiver:
        with sender:
            child.start()
        try:
            return receiver.recv() if receiver.poll(seconds) else {"error": f"stopped after {seconds:g} s"}
        except EOFError:
            child.join(seconds)
            return {"error": f"the process died with exit status {child.exitcode}"}
        finally:
            child.kill()
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()


def _serve(sender, function, args):
    os.setsid()  # a group of its own, so that the compilers that it starts end with it
    try:
        result = function(*args)
    except Exception as error:
        traceback.print_exc()
        result = {"error": describe(error)}
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(result)
