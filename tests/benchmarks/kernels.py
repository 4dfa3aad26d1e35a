"""What each kernel adds to the time until the table exists, on the simulated GPU.

python -m tests.benchmarks.kernels [--kernels N] [--rounds N]
"""

import argparse
import statistics
import time
from functools import partial

import torch

from tests.benchmarks.overhead import recorded
from tests.benchmarks.timing import interleaved
from tests.support.models import Does
from tests.support.simulated_gpu import gpu


def stopping_s(profiler, table, kernels):
    """Seconds from the end of the code until the table exists."""
    model = Does(lambda _: [gpu.launch(ns=100) for _ in range(kernels)])
    with profiler() as p:
        model()
        start = time.perf_counter()
    table(p)
    gpu.launched.clear()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.cuda.init()
    peers = {
        "native": (recorded, lambda p: p.df),
        "kineto": (partial(recorded, native=False), lambda p: p.df),
        "torch.profiler": (torch.profiler.profile, lambda p: p.key_averages().table()),
    }
    contenders = {
        (name, count): partial(stopping_s, *peer, count)
        for name, peer in peers.items()
        for count in (1, options.kernels)
    }
    seconds = {
        key: statistics.median(times)
        for key, times in interleaved(contenders, options.rounds).items()
    }
    added = {name: seconds[name, options.kernels] - seconds[name, 1] for name in peers}
    for name, took in added.items():
        ratio = took / added["torch.profiler"]
        print(f"{name:16}{took / options.kernels * 1e6:6.1f} µs a kernel, {ratio:.2f} of the last")


if __name__ == "__main__":
    main()
