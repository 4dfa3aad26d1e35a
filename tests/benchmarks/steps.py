"""Wall time of a GPT-2 training loop, every pause included, as a ratio to the plain loop.

python -m tests.benchmarks.steps [--rounds N] [--steps N]
"""

import argparse
import statistics
import time
from functools import partial

import torch

from tests.benchmarks.overhead import recorded, train
from tests.benchmarks.timing import interleaved, ratios


def timed(loop, **options):
    """Seconds until the table exists, and the ratio that the header's overhead implies."""
    start = time.perf_counter()
    if not options:
        loop()
        return time.perf_counter() - start, 1.0
    with recorded(**options) as p:
        loop()
    whole, summary = p.steps.cpu_ms.sum(), p.summary
    return time.perf_counter() - start, (whole + summary.pause_ms) / (whole - summary.overhead_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    step = train()
    run = partial(timed, lambda: [step() for _ in range(arguments.steps)])
    contenders = {
        "plain": run,
        "every step": partial(run, steps=None),
        "on Kineto": partial(run, native=False),
        "steps ::50": partial(run, steps=slice(None, None, 50)),
    }
    results = interleaved(contenders, arguments.rounds)
    plain = [seconds for seconds, _ in results.pop("plain")]
    for name, found in results.items():
        seconds, stated = zip(*found, strict=True)
        implied = statistics.median(stated)
        print(f"{name:12} {ratios(seconds, plain)}; the header implies {implied:.2f}")


if __name__ == "__main__":
    main()
