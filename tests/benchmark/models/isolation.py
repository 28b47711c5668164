"""A fresh process for each measurement, forked from a server that has done the slow imports and left CUDA alone."""

import functools
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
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


class Child:
    """A process that answers with what a top-level function returns. A generator waits at each yield until resumed."""

    def __init__(self, function: Callable[..., dict | Iterator[dict]], *args, method: str | None = None):
        context = multiprocessing.get_context(method or _start_method())
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, function, args))
        with theirs:
            self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def answer(self, seconds: float) -> dict:
        """The next one, or {"error": reason}."""
        try:
            return (
                self.connection.recv() if self.connection.poll(seconds) else {"error": f"stopped after {seconds:g} s"}
            )
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            return {"error": f"the process died with exit status {self._process.exitcode}"}

    def resume(self):
        with suppress(ConnectionError):  # `answer` tells how it died
            self.connection.send(None)

    def stop(self):
        if not self.connection.closed:
            self._process.kill()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self.connection.close()


def in_fresh_process(function: Callable[..., dict], *args, seconds: float) -> dict:
    """What the top-level `function` returns, or {"error": reason}. A calling script needs a `__main__` guard."""
    with Child(function, *args) as child:
        return child.answer(seconds)


@functools.cache
def _start_method() -> str:
    start_server()
    with Child(_start_cuda, method="forkserver") as child:
        failure = child.answer(120).get("error")
    if failure:
        print(f"A forked process cannot use the GPU, so each one will do its own imports: {failure}", flush=True)
    return "spawn" if failure else "forkserver"


def _start_cuda() -> dict:
    if torch.cuda.is_available():
        torch.cuda.init()
    return {}


def _serve(connection, function, args):
    os.setsid()  # a group of its own, so that the compilers that it starts end with it

    def answers():
        try:
            result = function(*args)
            yield from result if isinstance(result, Iterator) else [result]
        except Exception as error:
            traceback.print_exc()
            yield {"error": describe(error)}

    with suppress(EOFError, ConnectionError):  # the parent has gone
        for answer in answers():
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(answer)
            connection.recv()
