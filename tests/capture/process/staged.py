"""Stages each cause of running out of memory, follows the remedy, and runs the cell again.

Run as a program, it does so on the host under a real cap, and prints what happened as JSON.
"""

import gc
import json
import re
import sys

import numpy as np
import psutil
import torch
from torch import nn

import nbprof

MIB = 2**20
#: The room that each is given. A row of the batch takes 32 KiB of activations.
ROOM = 200 * MIB


class Notebook:
    def __init__(self, device):
        blocks = [
            nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8)) for _ in range(4)
        ]
        self.names = {"model": nn.Sequential(*blocks).to(device), "device": device}
        self.names |= {"torch": torch, "np": np, "nbprof": nbprof}

    def run(self, code):
        exec(code, self.names)

    def run_as_cell(self, code):
        """As Python's prompt does, it keeps the last error."""
        try:
            self.run(code)
        except ZeroDivisionError as error:
            sys.last_value, sys.last_traceback = error, error.__traceback__

    def profile(self, code):
        """The profile, also if the cell ran out of memory."""
        cell = "with nbprof.profile() as p:\n" + re.sub("(?m)^", "    ", code)
        try:
            self.run(cell)
        except (RuntimeError, MemoryError) as error:
            assert self.names["p"].summary.failure.out_of_memory, error
        return self.names.pop("p")


def step(rows):
    return f"model(torch.ones({rows}, 8, device=device)).sum().backward()"


def too_large(notebook):
    failed = notebook.profile(step(8192))
    budget = re.search(r'fit\("(.*?)"\)', failed.summary.failure.post_mortem.remedy)[1]
    rows = int(256 * notebook.profile(step(256)).fit(budget).batch)
    assert rows > 2048
    return failed, notebook.profile(step(rows))


def _leak(notebook, kept):
    cell = f"for _ in range(80):\n    out = model(torch.ones(256, 8, device=device))\n    {kept}"
    notebook.run("kept = []")
    failed = notebook.profile(cell)
    notebook.run("kept.clear()")
    return failed, notebook.profile(cell.replace(kept, "kept.append(out.sum().item())"))


def leak(notebook):
    return _leak(notebook, "kept.append(out.sum())")


def leak_outside_torch(notebook):
    return _leak(notebook, "kept.append(np.ones(2**21))")


def _follow(notebook, cell):
    failed = notebook.profile(cell)
    for code in re.findall("`(.*?)`", failed.summary.failure.post_mortem.remedy):
        notebook.run_as_cell(code)
    return failed, notebook.profile(cell)


def leftovers(notebook):
    notebook.run("old = {'features': torch.ones(35 * 2**20, device=device)}")
    return _follow(notebook, step(3072))


def last_traceback(notebook):
    notebook.run("def fail():\n    big = torch.ones(35 * 2**20, device=device)\n    1 / 0")
    notebook.run_as_cell("fail()")
    return _follow(notebook, step(3072))


def outcome(failed, again):
    account = failed.summary.failure.post_mortem
    return {
        "cause": account.cause,
        "held": {held.label: held.bytes for held in account.held},
        "text": str(failed),
        "runs again": again.summary.failure is None,
    }


if __name__ == "__main__":
    import resource

    torch.set_num_threads(1)
    Notebook("cpu").profile(step(8)).fit()  # All that is loaded on first use comes before the cap.
    outcomes = {}
    for stage in (too_large, leak, leak_outside_torch, leftovers, last_traceback):
        gc.collect()
        cap = psutil.Process().memory_info().vms + ROOM
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
        failed, again = stage(Notebook("cpu"))
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        process = failed.summary.process_memory
        assert (process.limit_bytes, process.limit_source) == (cap, "process")
        outcomes[stage.__name__] = outcome(failed, again)
    print(json.dumps(outcomes))
