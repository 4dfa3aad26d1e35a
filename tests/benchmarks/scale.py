"""Whole epochs, large models and the import. Each case runs in a process of its own.

python -m tests.benchmarks.scale
"""

import asyncio
import json
import resource
import statistics
import subprocess
import sys
import threading
import time

import torch
from torch import nn


def blocks(count):
    return nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(count)])


def epoch(module_calls, profiled):
    """A training loop inside one outer call, with 100 module calls in a step."""
    import nbprof

    class Trainer(nn.Module):
        def forward(self, steps):
            for _ in range(steps):
                self.model(torch.ones(4, 16)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    trainer, steps = Trainer(), module_calls // 100
    trainer.model = blocks(33)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=1e-6)
    trainer(3)
    before, start = _peak_mb(), time.perf_counter()
    if profiled:
        with nbprof.profile() as p:
            trainer(steps)
        assert p.df.calls[p.df.kind == "module"].sum() == module_calls + 1
    else:
        trainer(steps)
    return time.perf_counter() - start, _peak_mb() - before


def large(modules):
    """Seconds that profiling adds to one pass, until the table exists."""
    import nbprof

    model, x, extra = blocks(modules // 3), torch.ones(4, 16), []
    with torch.no_grad():
        for _ in range(6):
            start = time.perf_counter()
            model(x)
            middle = time.perf_counter()
            with nbprof.profile() as p:
                model(x)
            assert len(p.df) > modules - 3
            extra.append(time.perf_counter() - middle - (middle - start))
    return statistics.median(extra[1:])


def unregistered(count):
    """Modules in a plain list, called from a parent and then from the cell."""
    layers, x = [nn.ReLU() for _ in range(count)], torch.ones(2)

    class Parent(nn.Module):
        def forward(self):
            for layer in layers:
                layer(x)

    return lambda: (Parent()(), Parent().forward())


def tasks(count):
    """Requests of ten asyncio tasks, which wait inside their ranges."""
    model, x = nn.Linear(4, 4), torch.ones(4)

    async def serve():
        for _ in range(count // 10):
            with torch.profiler.record_function("request"):
                model(x)
                await asyncio.sleep(0)

    async def together():
        await asyncio.gather(*(serve() for _ in range(10)))

    return lambda: asyncio.run(together())


def worker(count):
    """Calls on one thread, while the cell's waits for it."""
    model, x = nn.Identity(), torch.ones(1)

    def run():
        thread = threading.Thread(target=lambda: all(model(x) is x for _ in range(count)))
        thread.start()
        thread.join()

    return run


def steps(count):
    """Calls of one small model from the cell, each of which is a step."""
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.ones(4)
    return lambda: all(model(x) is not None for _ in range(count))


AWKWARD = {unregistered: 1_000, tasks: 3_000, worker: 200_000, steps: 100_000}


def awkward(name, count):
    """Seconds plain and until the table exists, the megabytes added, and the table's rows."""
    import nbprof

    with nbprof.profile():
        nn.ReLU()(torch.ones(1))
    run, start = globals()[name](count), time.perf_counter()
    run()
    before, middle = _peak_mb(), time.perf_counter()
    with nbprof.profile() as p:
        run()
    return middle - start, time.perf_counter() - middle, _peak_mb() - before, len(p.df)


def importing():
    import pandas  # noqa: F401

    start = time.perf_counter()
    import nbprof

    middle = time.perf_counter()
    assert nbprof.profile
    return middle - start, time.perf_counter() - start


def _peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def apart(case, *args):
    command = [sys.executable, "-m", __spec__.name, case.__name__, json.dumps(args)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    bare, engine = apart(importing)
    print(f"import nbprof: {bare * 1e3:.0f} ms, and {engine * 1e3:.0f} ms with the engine loaded")
    small, big = apart(large, 2_000), apart(large, 20_000)
    print(f"Added to the run: {small:.2f} s for 2,000 modules, {big:.2f} s for 20,000")
    for case, usual in AWKWARD.items():
        for count in (usual, 10 * usual):
            plain, took, mb, rows = apart(awkward, case.__name__, count)
            print(
                f"{case.__name__}, {count:,}: {took:.2f} s, {took / plain:.1f}x plain, "
                f"+{mb:.0f} MB, {rows:,} rows"
            )
    plain, _ = apart(epoch, 100_000, False)
    # Short runs on both sides of the long one, since a machine's speed drifts over minutes.
    shorts = [apart(epoch, 100_000, True) for _ in range(3)]
    long, long_mb = apart(epoch, 1_000_000, True)
    shorts += [apart(epoch, 100_000, True) for _ in range(3)]
    short, short_mb = map(statistics.mean, zip(*shorts, strict=True))
    print(f"100,000 calls: {short / plain:.2f}x the plain loop, +{short_mb:.0f} MB")
    print(f"1,000,000 calls: {long / short:.1f}x as long as 100,000, +{long_mb:.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
    else:
        main()
