"""How often `nbprof.compare` finds a slower layer, and how often it blames another.

    python -m tests.benchmarks.compare_noise [--trials 4] [--slowed 5] [--spinners 0 3]

Each trial runs two copies of ResNet-18 in turn, with some convolutions of the second made 30%
slower. They come in a random order, and by default each of the 20 is tried once. The trials are
made beside each number of spinning processes.
"""

import argparse
import copy
import os
import random
import time
import timeit
from itertools import cycle, islice

import pandas as pd
import torch
import torchvision
from torch import nn

import nbprof
from tests.support.busy import spinning


def slow_down(module, share):
    """Add this share of each call's processor time, whatever the machine's speed.

    The extra work is counted out. Polling the clock would make the next layer slower too.
    """
    forward = module.forward
    step_s = min(timeit.repeat(lambda: sum(range(10**4)), number=1, repeat=50)) / 10**4

    def slower(x):
        start = time.thread_time()
        result = forward(x)
        sum(range(round(share * (time.thread_time() - start) / step_s)))
        return result

    module.forward = slower


@torch.no_grad()
def trial(model, image, targets):
    old, new = copy.deepcopy(model), copy.deepcopy(model)
    for target in targets:
        slow_down(new.get_submodule(target), 0.3)
    return nbprof.compare(lambda: old(image), lambda: new(image), memory=False, progress=False)


def score(change, targets):
    leaves = change.df[~change.df.path.isin(change.df.parent)].set_index("path").status
    slowed = leaves.index.isin([f"new.{target}" for target in targets])
    return {
        "Planted": len(targets),
        "Found": (leaves[slowed] == "slower").sum(),
        "False leaves": leaves[~slowed].isin(["slower", "faster"]).sum(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--slowed", type=int, default=5, help="convolutions in each trial")
    parser.add_argument("--spinners", type=int, nargs="+", default=[0, 3])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--size", type=int, default=64, help="the image's side")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = torchvision.models.resnet18().eval()
    image = torch.randn(1, 3, options.size, options.size)
    targets = [name for name, part in model.named_modules() if isinstance(part, nn.Conv2d)]
    random.Random(0).shuffle(targets)

    names = cycle(targets)
    groups = [list(islice(names, options.slowed)) for _ in range(options.trials)]

    results = []
    for count in options.spinners:
        with spinning(count):
            trials = [score(trial(model, image, group), group) for group in groups]
            load = round(os.getloadavg()[0], 1)
        results.append({"Spinners": count, "Load average": load, **pd.DataFrame(trials).sum()})
    print(f"{options.trials} trials, {options.threads} thread(s), torch {torch.__version__}")
    print(pd.DataFrame(results).to_string(index=False))


if __name__ == "__main__":
    main()
