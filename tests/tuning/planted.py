"""A training step whose time is planted, changes that move it, and all of its state as data."""

import random

import numpy as np
import torch
from torch import nn

from nbprof.tuning.change import Change
from nbprof.tuning.search import tune


def tuned(fn, *changes, models=(), **options):
    return tune(fn, *models, changes=changes, progress=False, **options)


class Saves(Change):
    """Takes `ms` off the time. Two with the same `cause` do not add up."""

    def __init__(self, costs, name, ms, cause=None):
        self.costs, self.name, self.ms, self.cause = costs, name, ms, cause or name

    def code(self, work):
        return f"# {self.name} on {work.name(work.models[0])}"

    def apply(self, work):
        self.before = self.costs.get(self.cause, 0)
        self.costs[self.cause] = min(self.before, -self.ms) if self.ms > 0 else -self.ms

    def undo(self, work):
        self.costs[self.cause] = self.before


class Training:
    def __init__(self, device="cpu"):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten()
        self.model = nn.Sequential(*layers, nn.Linear(16, 2)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=4)
        self.average = [p.detach().clone() for p in self.model.parameters()]
        self.generator, self.numbers = torch.Generator(), np.random.default_rng(0)
        self.x = torch.randn(5, 3, 4, 4).to(device)

    def step(self):
        self.optimizer.zero_grad()
        noise = torch.rand((), generator=self.generator).item() + self.numbers.random()
        loss = self.model(self.x + noise + random.random() + np.random.rand()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        for average, p in zip(self.average, self.model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.1)
        return loss

    def state(self):
        parameters = list(self.model.parameters())
        return frozen(
            {
                "tensors": [(id(t), t) for t in (*parameters, *self.model.buffers())],
                "gradients": [p.grad for p in parameters],
                "modules": [(list(vars(m)), m.training) for m in self.model.modules()],
                "hooks": [len(m._forward_hooks) for m in self.model.modules()],
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self.scheduler.state_dict(),
                "average": self.average,
                "random": [torch.get_rng_state(), random.getstate(), np.random.get_state()],
                "generators": [self.generator.get_state(), self.numbers.bit_generator.state],
                "settings": [
                    torch.get_num_threads(),
                    torch.get_float32_matmul_precision(),
                    torch.backends.cudnn.benchmark,
                    torch.is_grad_enabled(),
                    torch.is_autocast_enabled("cpu"),
                    nn.Module.__call__,
                ],
            }
        )


def frozen(value):
    """The value with each tensor as its bytes, its layout and its place."""
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().numpy().tobytes()
        return data, value.stride(), value.device, value.requires_grad
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(member) for key, member in value.items()}
    return list(map(frozen, value)) if isinstance(value, list | tuple) else value
