"""Saving the state of random number generators, to put it back later."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import Device

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)


class RandomState:
    """The global generators of torch, Python and NumPy, as they are now."""

    def __init__(self) -> None:
        self._restorers: list[Callable[[], object]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        self._devices: set[Device] = set()
        self.add_devices(accelerators.in_use())

    def add_devices(self, devices: Iterable[Device]) -> None:
        for device in set(devices) - self._devices:
            self._devices.add(device)
            module = getattr(torch, device.accelerator.type, None)
            if module and hasattr(module, "get_rng_state"):
                state = module.get_rng_state(str(device))
                self._restorers.append(partial(module.set_rng_state, state, str(device)))

    def add(self, generator: Any) -> None:
        """Save a generator of the user's too. It is of one of the types in `GENERATORS`."""
        if isinstance(generator, np.random.BitGenerator):
            self._restorers.append(partial(setattr, generator, "state", generator.state))
        elif isinstance(generator, np.random.RandomState):
            self._restorers.append(partial(generator.set_state, generator.get_state(legacy=False)))
        elif isinstance(generator, torch.Generator):
            self._restorers.append(partial(generator.set_state, generator.get_state()))
        elif not isinstance(generator, random.SystemRandom):
            self._restorers.append(partial(generator.setstate, generator.getstate()))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()
        # A device that was started since then had drawn nothing from its seed.
        for kind, index in set(accelerators.in_use()) - self._devices:
            for generator in kind.module.default_generators[index : index + 1]:
                generator.manual_seed(generator.initial_seed())
