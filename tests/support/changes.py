"""Really makes the changes that forecasts speak of, and measures them."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import nbprof
from tests.support.models import Does


def repeated(inputs, times):
    """A batch that is `times` as large."""

    def repeat(value):
        return value * times if isinstance(value, list) else torch.cat([value] * times)

    return tree_map(repeat, inputs, is_leaf=lambda value: isinstance(value, list))


def train_step(model, inputs):
    """The profile of a warm forward and backward pass. `inputs` are a tensor, or keywords."""

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        outputs = tree_leaves(model(**inputs) if isinstance(inputs, dict) else model(inputs))
        sum(out.mean() for out in outputs if getattr(out, "requires_grad", False)).backward()

    step()
    with nbprof.profile() as p:
        step()
    return p


def peak(profile, device="cpu"):
    return profile.summary.memory[device].peak_bytes


def paste(code, model):
    """Run a forecast's or a finding's code as a user would, whose variable is `model`."""
    assert code
    exec(code, {"model": model})


class Residual(nn.Module):
    """It keeps two tensors that are `hidden` wide for backward, and its input."""

    def __init__(self, hidden):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


def stack(hidden=(128,) * 6):
    """Residual blocks in a ModuleList named `layers`."""

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    return Does(forward, layers=nn.ModuleList(map(Residual, hidden)))
