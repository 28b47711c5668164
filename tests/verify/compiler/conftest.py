import pytest
import torch


@pytest.fixture(autouse=True)
def forget_graphs():
    """Dynamo remembers by code object which sizes have changed, and which functions it gave up on."""
    yield
    torch.compiler.reset()
