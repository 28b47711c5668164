"""Watching a program from outside: its calls of modules, and what PyTorch and Triton are busy with."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import nn

_CALL = "_compiled_call_impl"
"""What `nn.Module.__call__` runs if it is not None. Pickles and deep copies leave an instance's out."""
_LONGEST_WAIT_SECONDS = 120


def intercept_calls(enter: Callable[[nn.Module], bool], leave: Callable[[], None]) -> None:
    """`enter` is told of each call of a module, and where it returns True, `leave` is told of that call's end.

    A global hook would do as much, but it slows the calls of every module, and fused modules give way to it.
    """

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not enter(module):
            return module._call_impl(*args, **kwargs)
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            leave()

    # Dynamo passes over this frame, and still captures those below it.
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(call.__code__, strategy)
    setattr(nn.Module, _CALL, call)


def stop_intercepting() -> None:
    setattr(nn.Module, _CALL, None)


def exempt(module: nn.Module) -> None:
    """Its calls are no longer intercepted, and cost what they did."""
    vars(module).setdefault(_CALL, None)


def is_torch_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_loader_worker() -> bool:
    """Even at its exit, when from torch 2.14 on `get_worker_info` gives None."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__name__", None) == "_worker_loop"


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def compilations() -> tuple[int, int]:
    """How many frames Dynamo has captured, and how many of our kernels have been compiled or loaded."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["frames"]["total"] if dynamo else 0, len(_kernel_jobs())


def finish_compilations() -> None:
    """Waits for the kernels that are being compiled in the background."""
    futures.wait([job for job in list(_kernel_jobs().values()) if job.has_helper], timeout=_LONGEST_WAIT_SECONDS)


def _kernel_jobs() -> dict[Any, Any]:
    """Without importing Triton."""
    return getattr(sys.modules.get(f"{__package__}.triton_jobs"), "_jobs", {})
