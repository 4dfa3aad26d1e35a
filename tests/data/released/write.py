"""Wrote the files in this folder with nbprof at 1063c28. They are never written again.

It ran here as `python - < write.py`, so that no source path is a machine's, and with pandas 2.0
and numpy 1.24, whose pickles every later version opens.
"""

import pickle
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn

import nbprof
import nbprof.torchprof
from nbprof.lightning import ModuleProfiler


class Dense(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, size))

    def forward(self, x):
        return x @ self.weight


class Net(lightning.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.stem, self.größe, self.head = Dense(size), Dense(size), Dense(size)

    def forward(self, x):
        return self.head(self.größe(self.stem(x)))

    def training_step(self, batch):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def repeated(size):
    net = Net(size)
    return nbprof.measure(lambda: net(torch.ones(2, size)).sum().backward(), repeat=3, ops=True)


def dump(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


net = Net(4)
with nbprof.profile(ops=True) as single:
    net(torch.ones(2, 4)).sum().backward()
dump("untouched", single)
single.save("single.nbprof")
dump("touched", single)
single.df.sort_values("path", ascending=False, inplace=True)
single.save("sorted.nbprof")
dump("sorted", single)

before, after = repeated(4), repeated(8)
before.save("repeats.nbprof")
before.to_csv("repeats.csv")
comparison = nbprof.compare(before, after)
comparison.to_csv("comparison.csv")
dump("comparison", comparison)

with tempfile.TemporaryDirectory() as folder:
    for rank, profile in enumerate([before, after]):
        profile.summary.rank, profile.summary.world_size = rank, 2
        profile.save(f"{folder}/rank{rank}.nbprof")
    nbprof.load(folder).save("ranks.nbprof")

profiler = ModuleProfiler()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
loader = torch.utils.data.DataLoader([torch.ones(4)] * 2)
lightning.Trainer(profiler=profiler, max_epochs=1, **quiet).fit(net, loader)
profiler.dirpath = None
dump("lightning", profiler)

model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
observer = nbprof.torchprof.LatencyObserver(model)
observer.measure_latency(torch.ones(2, 4))
observer.result.details["source_file"] = "model.py"
with nbprof.torchprof.Profile(model) as used:
    model(torch.ones(2, 4))
# A torchprof Profile could be pickled only before it ran.
dump("torchprof", (observer, nbprof.torchprof.Profile(model), used.raw()))
