"""Really makes the changes that forecasts speak of, and measures them."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import nbprof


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
