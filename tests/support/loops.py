"""Loops of every kind, with exact times by the fake clock."""

import numpy as np
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

import nbprof
from nbprof.model import schema
from tests.support.checks import assert_adds_up
from tests.support.models import Does


class Slow(torch.optim.Optimizer):
    def __init__(self, model, clock, ms):
        super().__init__(model.parameters(), {})
        self.spend = lambda: clock.spend(ms)

    def step(self, closure=None):
        if closure:
            closure()
        self.spend()


class Loops:
    """Each method named in `EXPECTED` is a loop whose steps take those times."""

    EXPECTED = {  # noqa: RUF012
        "training": [116, 16, 216],
        "gan": [37, 37, 37],
        "three_optimizers": [6, 6],
        "accumulation": [33, 33, 33],
        "two_phases": [13, 13, 14, 14],
        "closure": [23, 23],
        "inside_a_module": [13, 13, 13],
        "validation": [13, 33],
        "inference": [13, 13, 13],
        "no_optimizer": [12, 12],
        "encoder_then_decoder": [60, 10, 10],
        "draft_and_target": [11, 11, 11],
        "sections": [15, 15, 15],
        "by_hand": [26, 26, 27],
        "no_model": [5],
        "sampler": [110, 10, 10, 10, 10],
        "two_encoders": [150, 10, 10, 10, 10, 120],
        "occasional_first": [17, 13, 17, 13, 17],
        "occasional_late": [13, 13, 17, 13, 17],
        "occasional_last": [13, 17, 13, 17],
        "alternating": [13, 14, 13, 14],
    }

    def __init__(self, clock):
        self.clock, self.x = clock, torch.ones(1, 1)

    def model(self, ms, size=4):
        model = Does(lambda self, x: self.clock.spend(ms) or x * self.weight.sum())
        model.clock, model.weight = self.clock, nn.Parameter(torch.ones(size))
        return model

    def trained(self, ms=10, step_ms=3):
        model = self.model(ms)
        return model, Slow(model, self.clock, step_ms)

    def training(self):
        model, optimizer = self.trained()
        self.clock.spend(100)
        for batch in DataLoader([0] * 3, collate_fn=lambda _: self.clock.spend(1) or self.x):
            self.clock.spend(2)
            model(batch)
            optimizer.step()
            optimizer.zero_grad()
        self.clock.spend(200)

    def gan(self):
        (maker, first), (critic, second) = self.trained(), self.trained(step_ms=4)
        for _ in range(3):
            critic(maker(self.x))
            first.step()
            critic(self.x)
            second.step()

    def three_optimizers(self):
        optimizers = [self.trained(step_ms=ms)[1] for ms in (1, 2, 3)]
        for optimizer in optimizers * 2:
            optimizer.step()

    def accumulation(self):
        model, optimizer = self.trained()
        for _ in range(3):
            for _ in range(3):
                model(self.x).sum().backward()
            optimizer.step()

    def two_phases(self):
        phases = self.trained(), self.trained(step_ms=4)
        for model, optimizer in phases:
            for _ in range(2):
                model(self.x)
                optimizer.step()

    def closure(self):
        model, optimizer = self.trained()
        for _ in range(2):
            optimizer.step(lambda: model(model(self.x)))

    def inside_a_module(self):
        model, optimizer = self.trained()
        Does(lambda _: [(model(self.x), optimizer.step()) for _ in range(3)], model=model)()

    def validation(self):
        model, optimizer = self.trained()
        for _ in range(2):
            model(self.x)
            optimizer.step()
        model(model(self.x))

    def inference(self):
        transform, model, loss = self.clock.layer(1), self.model(10), self.clock.layer(1)
        for _ in range(3):
            loss(model(transform(transform(self.x))))

    def no_optimizer(self):
        model = self.model(10)
        for _ in range(2):
            loss = model(self.x).sum()
            self.clock.spend(2)
            loss.backward()

    def encoder_then_decoder(self):
        encoder, decoder = self.model(50, size=100), self.model(10)
        encoder(self.x)
        for _ in range(3):
            decoder(self.x)

    def draft_and_target(self):
        draft, target = self.model(1), self.model(10, size=100)
        for _ in range(3):
            target(draft(self.x))

    def sections(self):
        model = self.model(10)
        for name in ("prefill", "decode", "decode"):
            with record_function(name):
                model(self.x)
                self.clock.spend(2)
            with record_function("sample"):
                self.clock.spend(3)

    def by_hand(self):
        model, optimizer = self.trained()
        for _ in range(3):
            for _ in range(2):
                model(self.x)
                optimizer.step()
            nbprof.step()
        self.clock.spend(1)

    def sampler(self):
        encoder, denoiser = self.model(50, size=100), self.model(10)
        with torch.no_grad():
            encoder(encoder(self.x))
            for _ in range(5):
                denoiser(self.x)

    def two_encoders(self):
        small, large, decoder = (self.model(*n) for n in ((20, 50), (50, 100), (55, 200)))
        denoiser = self.model(10)
        with torch.no_grad():
            for model in (small, large, small, large, *[denoiser] * 6, decoder, decoder):
                model(self.x)

    def _occasional(self, count, before=(), after=()):
        model, optimizer = self.trained()
        other = Slow(model, self.clock, 4)
        for step in range(count):
            model(self.x)
            for wanted in (other,) * (step in before) + (optimizer,) + (other,) * (step in after):
                wanted.step()

    def occasional_first(self):
        self._occasional(5, before=(0, 2, 4))

    def occasional_late(self):
        self._occasional(5, before=(2, 4))

    def occasional_last(self):
        self._occasional(4, after=(1, 3))

    def alternating(self):
        players = self.trained(), self.trained(step_ms=4)
        for turn in DataLoader([0, 1, 0, 1], batch_size=None):
            model, optimizer = players[turn]
            model(self.x)
            optimizer.step()

    def no_model(self):
        self.clock.spend(5)


def assert_steps_add_up(profile):
    """The recorded steps add up to the table, and each to its phases."""
    assert_adds_up(profile)
    steps, root = profile.steps.dropna(subset="other_ms"), profile.df.iloc[0]
    close = {"rtol": 1e-9, "atol": 1e-5}
    for device in schema.DEVICES:
        if not np.isnan(root[f"{device}_ms"]):
            times = steps[f"{device}_ms"]
            np.testing.assert_allclose(times.sum(), root[f"{device}_ms"], **close)
            np.testing.assert_allclose(
                steps[schema.step_phases(device)].sum(axis=1), times, **close
            )
