"""The overrides under PyTorch's other modes and transforms."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from tests.verify.compare import Case, check, each
from tests.verify.inputs import Input
from xpu_extension import use_open_triton

HITS = ("add.Tensor", "native_layer_norm", "sum.dim_IntList")
ARGS = (Input((5, 67, 100)), Input((100,)))


def model(x, bias):
    return F.layer_norm(x + bias, (100,)).sum(-2)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@each(
    [
        Case("no_grad", HITS, torch.no_grad()(model), ARGS),
        Case("inference_mode", HITS, torch.inference_mode()(model), ARGS),
        Case("deterministic", HITS, deterministic()(model), ARGS),
        Case("vmap", HITS, torch.vmap(model, in_dims=(0, None)), ARGS),
    ]
)
def test_served_under(case, device):
    check(case, device)


def test_fake_and_meta_tensors_reach_no_kernel(device):
    from torch._subclasses import FakeTensorMode

    args = [arg.build(device) for arg in ARGS]
    mode = FakeTensorMode()
    fakes, metas = [mode.from_tensor(arg) for arg in args], [arg.to("meta") for arg in args]
    with use_open_triton(device=device.type, strict=True) as report:
        shapes = {model(*fakes).shape, model(*metas).shape}
    assert shapes == {(5, 100)}
    assert not report.hits


def test_the_random_stream_is_untouched(device):
    args = [arg.build(device) for arg in ARGS]
    torch.manual_seed(1)
    with use_open_triton(device=device.type, strict=True) as report:
        model(*args)
    after = torch.rand(8, device=device)
    torch.manual_seed(1)
    assert set(report.hits) == set(HITS)
    assert torch.equal(after, torch.rand(8, device=device))


@pytest.fixture
def dynamo():
    import torch._dynamo

    torch._dynamo.reset()
    yield torch._dynamo
    torch._dynamo.reset()


def test_dynamo_does_not_trace_the_overrides(dynamo, device):
    def runs_eagerly(x):
        # A graph break inside a loop makes Dynamo give up on this frame, while it still watches for new ones.
        for _ in range(2):
            dynamo.graph_break()
            x = x + 1
        return x

    def frames_seen(enabled):
        dynamo.reset()
        dynamo.utils.counters.clear()
        with use_open_triton(enabled, device=device.type, strict=True) as report:
            result = torch.compile(runs_eagerly, backend="eager")(x)
        assert result.tolist() == [2.0] * 8
        assert report.hits["add.Tensor"] == (2 if enabled else 0)
        return dynamo.utils.counters["frames"]["total"]

    x = torch.zeros(8, device=device)
    assert frames_seen(enabled=True) == frames_seen(enabled=False)


def test_a_block_inside_a_compiled_function(dynamo, device):
    device_type = device.type

    @torch.compile(backend="eager")
    def compiled(x):
        with use_open_triton(device=device_type, strict=True) as report:
            x = x + 1
        return x + 1, report

    for _ in range(2):
        result, report = compiled(torch.zeros(8, device=device))
        assert result.tolist() == [2.0] * 8
        assert report.hits == {"add.Tensor": 1}
