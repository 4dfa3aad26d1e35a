"""How often `nbprof.compare` is wrong on real models, on a quiet and on a busy machine.

    python -m tests.benchmarks.compare_noise [--trials 10] [--threads 1]

Each trial measures a model three times, with 10 repeats: twice as it is, and once with one module
30% slower. The busy machine has a spinning process for each core.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from statistics import fmean

import torch
import torchvision
from torch import nn

import nbprof

SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def workloads():
    """A name, one step, the model, and the module to slow down."""
    resnet, image = torchvision.models.resnet18().eval(), torch.randn(1, 3, 96, 96)
    yield "ResNet-18 inference", torch.no_grad()(lambda: resnet(image)), resnet, "layer4.1.conv1"

    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder, tokens = nn.TransformerEncoder(layer, 4), torch.randn(2, 64, 128)
    yield "Transformer forward", lambda: encoder(tokens), encoder, "layers.2.self_attn"

    blocks = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8)]
    mlp, batch = nn.Sequential(*blocks), torch.randn(128, 512)
    yield "MLP training step", lambda: mlp(batch).sum().backward(), mlp, "5.0"


@contextmanager
def busy():
    command = [sys.executable, "-S", "-c", SPIN]
    spinners = [subprocess.Popen(command) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@contextmanager
def slowed(module, extra_ms):
    def spin(*_):
        end = time.thread_time() + extra_ms / 1e3
        while time.thread_time() < end:
            pass

    handle = module.register_forward_hook(spin)
    try:
        yield
    finally:
        handle.remove()


def trial(step, model, target, extra_ms, first_load, second_load):
    """The load, the share of rows flagged in error, and if the change is flagged and largest."""

    def measure():
        return nbprof.measure(step, model, progress=False)

    with first_load():
        before = measure()
    with second_load():
        again = measure()
        with slowed(model.get_submodule(target), extra_ms):
            after = measure()
    false = nbprof.compare(before, again).df.status.isin(["slower", "faster"]).mean()
    df = nbprof.compare(before, after).df.set_index("path")
    path = f"{df.index[1]}.{target}"
    lineage = [df.index[0], *(row for row in df.index if f"{path}.".startswith(f"{row}."))]
    load = fmean(after.summary.cpu_wait_ms or [math.nan]) / after.summary.wall_ms
    found = (df.status[lineage] == "slower").all()
    return load, false, found, df.cpu_self_ms_delta.idxmax() == path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    machines = {
        "quiet": (nullcontext, nullcontext),
        "busy": (busy, busy),
        "quiet, then busy": (nullcontext, busy),
    }
    print(f"{options.trials} trials, {options.threads} thread(s), torch {torch.__version__}")
    print("Model | Machine | Waiting | Rows flagged | Trials over 5% | 30% flagged | Largest delta")
    for name, step, model, target in workloads():
        df = nbprof.measure(step, model, warmup=3, progress=False).df
        extra_ms = 0.3 * df.cpu_ms[df.path == f"{df.path[1]}.{target}"].item()
        for machine, loads in machines.items():
            trials = [trial(step, model, target, extra_ms, *loads) for _ in range(options.trials)]
            load, false, found, largest = zip(*trials, strict=True)
            figures = [
                f"{fmean(load):.0%}",
                f"{fmean(false):.1%}",
                sum(share > 0.05 for share in false),
            ]
            print(name, machine, *figures, sum(found), sum(largest), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
