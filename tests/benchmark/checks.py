"""What a call must pass for its time to count."""

import itertools

import torch

import xpu_extension
from tests.benchmark.case import Benchmark
from tests.benchmark.timing import tensors_in
from tests.verify.accuracy import assert_accurate

PEER_TOLERANCE = 0.02  # passes any bf16 rounding scheme, and fails a peer that computes something else


def overrides(device):
    """The block under test: compiled kernels on a GPU, the interpreter on CPU."""
    return xpu_extension.use_open_triton(device=torch.device(device).type)


def counts(report) -> dict:
    """A block's hits and fallbacks, fit for JSON."""
    fallbacks = {f"{overload}: {reason}": calls for (overload, reason), calls in report.fallbacks.items()}
    return {"hits": dict(report.hits), "fallbacks": fallbacks}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def is_small(device) -> bool:
    return torch.device(device).type == "cpu"


def check_ours(case: Benchmark, device):
    """Our kernels serve the case, as accurately as PyTorch's."""
    seeds = itertools.count()

    def draw():
        seed = next(seeds)
        args = _seeded_arguments(case, device, seed)
        with overrides(device) as report:
            ours = case.ours(*args)
        missed = [overload for overload in case.overloads if not report.hits[overload]]
        assert not missed, f"not hit: {missed}, fallbacks: {dict(report.fallbacks)}"
        native = case.run(*_seeded_arguments(case, device, seed))
        return ours, native, case.run(*map(_in_float64, _seeded_arguments(case, device, seed)))

    assert_accurate(*draw(), redraw=draw)


def check_peer(case: Benchmark, device, serve):
    """The peer computes the same function as PyTorch."""
    args = _seeded_arguments(case, device)
    with serve(case) as run:
        theirs = run(*args)
    native = case.run(*_seeded_arguments(case, device))
    for actual, expected in zip(tensors_in(theirs), tensors_in(native), strict=True):
        assert actual.shape == expected.shape, f"shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
        difference = (actual.float() - expected.float()).where(actual != expected, 0)
        error = float(difference.norm() / expected.float().nan_to_num(0, 0, 0).norm().clamp_min(1e-30))
        assert error < PEER_TOLERANCE, f"differs from PyTorch by {error:.2g}"


def _seeded_arguments(case, device, seed=0):
    # The same values in new tensors, since a case may write to its input.
    torch.manual_seed(seed)
    return (case.make_steady or case.make)(device, is_small(device))


def _in_float64(arg):
    if isinstance(arg, torch.Tensor) and arg.is_floating_point():
        return arg.detach().double().requires_grad_(arg.requires_grad)
    return arg
