"""How often `nbprof.compare` finds a slower layer, and how often it blames another.

    python -m tests.benchmarks.compare_noise [--trials 20] [--spinners N] [--threads 1] [--size 64]

Each trial runs two copies of ResNet-18 in turn, with one convolution of the second made 30% slower.
The convolutions come in a random order, so 20 trials try each once. The trials are made twice: as
the machine is, and beside spinning processes, by default one for each core.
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
def trial(model, image, target):
    old, new = copy.deepcopy(model), copy.deepcopy(model)
    slow_down(new.get_submodule(target), 0.3)
    change = nbprof.compare(lambda: old(image), lambda: new(image), progress=False)
    leaves = change.df[~change.df.path.isin(change.df.parent)].set_index("path").status
    try:
        change.check(time=0.10)
    except AssertionError:
        failed = True
    else:
        failed = False
    return {
        "Found": leaves.pop(f"new.{target}") == "slower",
        "False leaves": leaves.isin(["slower", "faster"]).sum(),
        # No convolution is a third of the total, so this limit should hold.
        "Failed time=0.10": failed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--spinners", type=int, nargs="+", default=[0, os.cpu_count()])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--size", type=int, default=64, help="the image's side")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = torchvision.models.resnet18().eval()
    image = torch.randn(1, 3, options.size, options.size)
    targets = [name for name, part in model.named_modules() if isinstance(part, nn.Conv2d)]
    random.Random(0).shuffle(targets)

    results = []
    for count in options.spinners:
        with spinning(count):
            trials = [trial(model, image, name) for name in islice(cycle(targets), options.trials)]
            load = round(os.getloadavg()[0], 1)
        results.append({"Spinners": count, "Load average": load, **pd.DataFrame(trials).sum()})
    print(f"{options.trials} trials, {options.threads} thread(s), torch {torch.__version__}")
    print(pd.DataFrame(results).to_string(index=False))


if __name__ == "__main__":
    main()
