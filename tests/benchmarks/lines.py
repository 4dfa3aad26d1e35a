"""What `lines=True` costs, as a ratio to nbprof without it, beside line_profiler.

python -m tests.benchmarks.lines [--rounds N]

line_profiler, if it is installed, is given the functions that nbprof followed, and its ratio is to
the plain model.
"""

import argparse
import gc
import importlib.util
import platform
import statistics
from functools import partial
from types import FunctionType

import torch

import nbprof
from tests.benchmarks import overhead
from tests.benchmarks.timing import interleaved, ratios

WORKLOADS = {"train": overhead.train, "generate": overhead.generate}


def with_nbprof(run, lines):
    return overhead.profiled(run, partial(nbprof.profile, lines=lines), lambda p: p.df)


def followed(run):
    """The functions that have lines in a profile of `run`."""
    with nbprof.profile(lines=True) as p:
        run()
    starts = set(zip(p.sources.file, p.sources.line, strict=True))
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    return [f for f in functions if (f.__code__.co_filename, f.__code__.co_firstlineno) in starts]


def with_line_profiler(run, profiler):
    return overhead.profiled(run, lambda: profiler, lambda _: profiler.get_stats())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {rounds} rounds\n")
    print("| Workload | Plain | Profiler | Against | Run time | Time to the table |")
    print("|---|--:|---|---|--:|--:|")
    for name, make in WORKLOADS.items():
        run = make()
        contenders = {
            "plain": partial(overhead.plain, run),
            "nbprof": partial(with_nbprof, run, lines=False),
            "nbprof, lines": partial(with_nbprof, run, lines=True),
        }
        pairs = [("nbprof, lines", "nbprof"), ("nbprof, lines", "plain")]
        times = interleaved(contenders, rounds)
        results = [(ours, base, times) for ours, base in pairs]
        if importlib.util.find_spec("line_profiler"):
            from line_profiler import LineProfiler

            # It comes last, because it replaces the code of the functions that it is given.
            peer = partial(with_line_profiler, run, LineProfiler(*followed(run)))
            both = {"plain": contenders["plain"], "line_profiler": peer}
            results.append(("line_profiler", "plain", interleaved(both, rounds)))
        for ours, base, times in results:
            plain = statistics.median(body for body, _ in times["plain"])
            cells = (
                ratios([t[part] for t in times[ours]], [t[part] for t in times[base]])
                for part in (0, 1)
            )
            print(f"| {name} | {plain * 1e3:.0f} ms | {ours} | {base} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
