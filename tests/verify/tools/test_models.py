"""Which modules of a running program are its outermost models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpu_extension
from xpu_extension._compat.torch_watching import compilations
from xpu_extension._tools import models as models_module
from xpu_extension._tools.models import Models


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 8))

    def forward(self, x):
        return nn.Tanh()(self.decoder(self.encoder(x)))

    def generate(self, x):
        return self(self(x))

    def training_step(self, x):
        return nn.MSELoss()(self.decoder(self.encoder(x)), x)


class Metric(nn.Module):
    update = compute = None

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).mean()


@pytest.fixture
def net(device):
    return Net().to(device)


@pytest.fixture
def models(device):
    models = Models(device.type, "compile")
    models.switch(True)
    models.watch()
    yield models
    models.stop()


@pytest.fixture
def found(models, monkeypatch):
    """The models that would have been compiled."""
    found = []
    monkeypatch.setattr(models_module, "compile", found.append)
    return found


def redirected(net, x):
    """As Lightning calls a step through DDP."""
    original = net.forward

    def step(x):
        net.forward = original
        return net(x)

    net.forward = step
    return net(x)


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (lambda net, x: (net(x), net(x), net.encoder(x)), [""]),
        (lambda net, x: net.generate(x), [""]),
        (lambda net, x: net.training_step(x), ["encoder", "decoder"]),
        (lambda net, x: (net.encoder(x), net(x)), ["encoder", ""]),
        (lambda net, x: Metric(net)(x), [""]),
        (lambda net, x: nn.Sequential(nn.Dropout(), nn.Flatten())(x), []),
        (lambda net, x: checkpoint(net, x, use_reentrant=False).sum().backward(), [""]),
        (lambda net, x: net.to("meta")(x.to("meta")), []),
        (lambda net, x: torch.fx.symbolic_trace(net.encoder.append(Metric(net.decoder))), []),
        (lambda net, x: torch.vmap(net)(x), []),
    ],
)
def test_the_outermost_models(use, names, found, net, x):
    use(net, x)
    assert found == list(map(net.get_submodule, names))


def test_a_step_in_the_place_of_forward_is_not_taken_for_it(models, net, x):
    forwards = []
    models.on_call = lambda model: forwards.append(vars(model).get("forward"))
    models.switch(False)
    redirected(net, x)
    assert forwards == [net.forward]


def test_a_compiled_model_is_switched_off_and_on_without_a_new_capture(models, net, x, block):
    runs, captures = [], set()
    for is_on in True, False, True:
        models.switch(is_on)
        with torch.no_grad(), block() as report:
            net(x)
        runs.append(report.hits["compiled_graph"])
        captures.add(compilations()[0])
    assert runs == [1, 0, 1] and len(captures) == 1


def test_ddp_is_looked_through(found, net, x, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        nn.parallel.DistributedDataParallel(net)(x)
    finally:
        torch.distributed.destroy_process_group()
    assert found == [net]


def test_an_error_in_one_model_does_not_hide_the_next(found, net, x):
    with pytest.raises(RuntimeError, match="shapes"):
        net.encoder(x.T)
    net.decoder(x)
    assert found == [net.encoder, net.decoder]


def test_a_watched_model_can_be_copied_and_scripted(found, net, x):
    expected = net.encoder(x)
    copies = [
        copy.deepcopy(net.encoder),
        pickle.loads(pickle.dumps(net.encoder)),
        torch.jit._script.script(net.encoder),
    ]
    assert all(torch.equal(one(x), expected) for one in copies) and found[1:] == copies[:2]


def test_the_programs_own_compilation_is_left_alone(models, found, net, x):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compile(net.encoder, backend=backend)(x)
    torch.compile(lambda x: net.decoder.__call__(x), backend=backend, fullgraph=True)(x)
    with torch.compiler.set_stance("force_eager"):
        xpu_extension.compile(net)(x)
    assert len(graphs) == 2 and not found and models.has_own_changes
    assert set(models.outcomes) == {("OptimizedModule", "left to torch.compile"), ("Net", "compiled already")}
