"""Wrote the files in this folder with nbprof at ccc5683. They are never written again.

It ran here as `python write.py`, with the code under the name "train.py" so that no source path is
a machine's, and without pandas 3's type for text, so that pandas 2 opens the pickles.
"""

import linecache
import pickle
from pathlib import Path

import pandas as pd

pd.set_option("future.infer_string", False)

CODE = '''
import torch
from torch import nn

import nbprof


class Dense(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, size))

    def forward(self, x):
        """A product."""
        return torch.einsum("bi,io->bo", x, self.weight).tanh()  # and a squash


class Gate(nn.Module):
    def forward(self, x):
        x = x * 2
        if x.sum() > 0:
            return x + 1
        return x


class Net(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.stem, self.head = Dense(size), Dense(size)

    def forward(self, x):
        return self.head(self.stem(x))


def train(size, **options):
    net = Net(size)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
    with nbprof.profile(**options) as profile:
        for _ in range(3):
            net(torch.ones(16, size)).sum().backward()
            optimizer.step()
    return profile


def compiled():
    net = Gate()
    net.compile(backend="eager")
    with nbprof.profile() as profile:
        net(torch.ones(2))
        net(torch.ones(3))
    return profile
'''

linecache.cache["train.py"] = len(CODE), None, CODE.splitlines(keepends=True), "train.py"
script = {"__name__": "train"}
exec(compile(CODE, "train.py", "exec"), script)

trained = script["train"](8, lines=True, ops=True)
profiles = {
    "trained": trained,
    "compiled": script["compiled"](),
    "sampled": script["train"](8, steps=slice(1, 2)),
}
for name, profile in profiles.items():
    profile.save(f"{name}.nbprof")
trained.select(steps=1).save("selected.nbprof")
trained.to_csv("trained.csv")
comparison = script["nbprof"].compare(profiles["sampled"], profiles["compiled"])
comparison.to_csv("comparison.csv")
for name, value in {"trained": trained, "comparison": comparison}.items():
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
