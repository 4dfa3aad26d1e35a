"""`nbprof.load` on traces, as a ratio to `json.load` on the same unpacked file.

python -m tests.benchmarks.trace_load TRACE...
"""

import gzip
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nbprof
from tests.benchmarks.timing import interleaved, ratios


def seconds(load, path):
    start = time.perf_counter()
    load(path)
    return time.perf_counter() - start


def with_json(path):
    with path.open() as file:
        json.load(file)


def main():
    for given in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            path, data = Path(folder) / "trace.json", given.read_bytes()
            path.write_bytes(gzip.decompress(data) if given.suffix == ".gz" else data)
            loaders = {"json": with_json, "nbprof": lambda path: nbprof.load(path).df}
            times = interleaved({n: partial(seconds, f, path) for n, f in loaders.items()}, 5)
            size = path.stat().st_size / 1e6
        print(f"{given.name}, {size:.0f} MB: {ratios(times['nbprof'], times['json'])}")


if __name__ == "__main__":
    main()
