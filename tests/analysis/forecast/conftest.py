import pytest
import torch

from tests.support.changes import stack, train_step


@pytest.fixture(scope="session")
def stacked():
    """A step of `stack()`. Tests only read it."""
    return train_step(stack(), torch.ones(1000, 16))
