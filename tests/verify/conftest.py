import pytest
import torch

pytest.register_assert_rewrite("tests.verify.compare")


@pytest.fixture(autouse=True)
def seed():
    """Give every test the same random inputs, whichever tests ran before it."""
    torch.manual_seed(0)
