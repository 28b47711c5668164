"""The libraries that we compare against.

A peer's `load()` imports it and gives `serve`. `serve(case)` is a context manager that yields the peer's
version of `case.run`, or raises `NoKernel`. No peer keeps tuning results between processes: the processes
that warm the compile caches share the GPU, so their choices would be wrong.
"""

import atexit
import functools
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from tests.benchmark.case import EPS, ForwardBackward


class NoKernel(Exception):
    def __init__(self):
        super().__init__("it has no kernel for the op")


@dataclass(frozen=True)
class Peer:
    label: str
    distribution: str
    load: Callable[[], Callable]


def _replace_forward(run, replace):
    if isinstance(run, ForwardBackward):
        return ForwardBackward(replace(run.forward))
    return replace(run)


def _load_compile():
    from torch._inductor import config

    config.autotune_local_cache = False
    config.compile_threads = 1  # the warm-up is parallel already, and a pool of workers is slow to start
    compile_static = functools.partial(torch.compile, dynamic=False, fullgraph=True)

    @functools.lru_cache(maxsize=1)
    def compiled(case):
        torch.compiler.reset()  # cases share functions, and Dynamo stops recompiling one after a few shapes
        return _replace_forward(case.run, compile_static)

    return lambda case: nullcontext(compiled(case))


def _load_liger():
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction, layer_norm_backward
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction, _str_to_casting_mode, rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    from tests.verify.base_op.norm import test_layer_norm, test_rms_norm

    def rms_backward(grad, x, weight, rstd):
        mode, settings = _str_to_casting_mode["gemma"], calculate_settings(x.shape[-1])  # "gemma" works in fp32
        flat = grad.contiguous(), x.flatten(0, -2), weight, rstd.flatten()
        return rms_norm_backward(*flat, 0.0, mode, *settings, in_place=False, row_mode=None)

    def backward(grad, x, weight, bias, mean, rstd):
        return layer_norm_backward(grad, x, weight, bias, mean.flatten(), rstd.flatten())

    kernels = {
        test_layer_norm.layer_norm: lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, EPS),
        test_layer_norm.layer_norm_backward: backward,
        test_rms_norm.rms_norm: lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma"),
        test_rms_norm.rms_norm_backward: rms_backward,
    }

    def kernel_for(function):
        if function not in kernels:
            raise NoKernel
        return kernels[function]

    return lambda case: nullcontext(_replace_forward(case.run, kernel_for))


def _load_flag_gems():
    import triton.testing

    warnings.simplefilter("ignore", UserWarning)  # its kernels raise hundreds
    tuning_cache = os.environ["FLAGGEMS_CACHE_DIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, tuning_cache, ignore_errors=True)
    os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    # It tries hundreds of configurations. 20 ms each is about a hundred samples, in a fifth of the default time.
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=5, rep=20)

    import flag_gems

    functions = {overload: function.__name__ for overload, function, *_ in flag_gems._FULL_CONFIG}

    @contextmanager
    def serve(case):
        if not set(case.overloads) <= set(functions):
            raise NoKernel
        with flag_gems.use_gems(include=[functions[overload] for overload in case.overloads]):
            missed = set(case.overloads) - set(flag_gems.all_registered_keys())
            assert not missed, f"not registered: {missed}"
            yield case.run

    return serve


PEERS = {
    "compile": Peer("torch.compile", "torch", _load_compile),
    "liger": Peer("Liger", "liger-kernel", _load_liger),
    "flaggems": Peer("FlagGems", "flag-gems", _load_flag_gems),
}
