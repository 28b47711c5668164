"""Every workload builds and steps at its small size."""

import math

import pytest
import torch

from tests.benchmark.whole_steps.steps import Training
from tests.benchmark.whole_steps.workloads import LIBRARIES, WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_small_workload_takes_a_step(name, device):
    try:
        workload = WORKLOADS[name].build(device, small=True)
        loss = workload.loss_of(workload.step())
    except ModuleNotFoundError as error:
        if error.name not in LIBRARIES:
            raise
        pytest.skip(f"needs {error.name}")
    except RuntimeError as error:
        if "Couldn't load custom C++ ops" not in str(error):
            raise
        pytest.skip("torchvision's compiled operators do not load beside this torch")
    assert math.isfinite(loss) and loss
    assert workload.model.training == isinstance(workload, Training)
    if workload.model.training:
        assert workload.optimizer.state and all(parameter.grad is None for parameter in workload.parameters)


def test_a_workload_is_the_same_at_every_build():
    first, second = (WORKLOADS["ppo"].build("cpu", small=True).step() for _ in range(2))
    assert torch.equal(first, second)
