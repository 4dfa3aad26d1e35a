"""Runs out of memory under a real cap, follows the advice, and prints what then ran."""

import json
import re
import resource

import torch
from torch import nn

import nbprof

ROWS, SMALL, CAP = 4096, 256, 250 * 2**20
model = nn.Sequential(
    *(nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)) for _ in range(16))
)


def step(rows):
    model.zero_grad()
    try:
        with nbprof.profile() as profile:
            model(torch.randn(rows, 16)).sum().backward()
    except RuntimeError:
        assert profile.summary.failure.out_of_memory
    return profile


# All that is imported on first use comes before the cap.
nbprof.checkpoint(model, "0")
step(8).fit()
nbprof.undo_checkpoint(model)
with open("/proc/self/statm") as sizes:
    in_use = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + CAP, resource.RLIM_INFINITY))

failed = step(ROWS)
budget = re.search(r'fit\("(.*?)"\)', failed.notes[0])[1]
small = step(SMALL)
fit = small.fit(budget)
ran = {"rows": int(SMALL * fit.batch), "findings": [finding.rule for finding in failed.findings]}
ran["smaller batch"] = step(ran["rows"]).summary.failure is None
lean = small.forecast([f"model.{i}" for i in range(16)], batch=ROWS / SMALL)
assert lean.total_bytes < fit.budget_bytes
exec(lean.code)
ran["checkpointed"] = step(ROWS).summary.failure is None
print(json.dumps(ran))
