"""Small and awkward models, and helpers to check their profiles."""

import time
from collections import Counter
from contextlib import contextmanager

import torch
from torch import nn


class Does(nn.Module):
    """A module with the given children, whose forward is `function(self, *args)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args):
        return self.function(self, *args)


class FakeClock:
    """Moves only when it is told to."""

    def __init__(self):
        self.ms = self.waited_ms = 0

    def __call__(self):
        return self.ms / 1e3

    def spend(self, ms):
        self.ms += ms

    def wait(self, ms):
        """Spend this long waiting for a core."""
        self.waited_ms += ms
        self.spend(ms)

    def waited_ns(self, _file):
        return round(self.waited_ms * 1e6)

    def layer(self, ms):
        """A module whose forward takes exactly this long."""
        return Does(lambda _, x: self.spend(ms) or x)


class Sleeper(nn.Module):
    """For times that Kineto takes, by the real clock. It keeps how long it really slept."""

    def __init__(self, forward_ms, backward_ms=0):
        super().__init__()
        self.planted = {"forward": forward_ms, "backward": backward_ms}
        self.slept = Counter()

    def sleep(self, phase):
        start = time.perf_counter()
        time.sleep(self.planted[phase] / 1e3)
        self.slept[phase] += (time.perf_counter() - start) * 1e3

    def forward(self, x):
        self.sleep("forward")
        return _SleepInBackward.apply(x, self)


class _SleepInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sleeper):
        ctx.sleeper = sleeper
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.sleeper.sleep("backward")
        return grad, None


def mlp(width=8, hidden=None):
    hidden = hidden or width
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


def calls(profile):
    """Calls by path, for the modules that were called."""
    df = profile.df[profile.df.kind.isin(["module", "compiled", "scripted"])]
    return dict(zip(df.path, df.calls, strict=True))


def noted(profile, text):
    return any(text in note for note in profile.notes)


@contextmanager
def counted_by_hooks(model):
    """Counts each module's calls with plain forward hooks."""
    counts = Counter()

    def count(module, _):
        counts[module] += torch._C._current_graph_task_id() == -1  # Recomputation is not a call.

    hooks = [module.register_forward_pre_hook(count) for module in model.modules()]
    yield counts
    for hook in hooks:
        hook.remove()
