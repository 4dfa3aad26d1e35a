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

import pandas as pd
import torch
import torchvision
from torch import nn

import nbprof
from tests.benchmarks.overhead import gpt2, inference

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

    gpt, words = gpt2(3).eval(), torch.randint(1000, (2, 192))
    yield "GPT-2 inference", inference(gpt, words), gpt, "transformer.h.1.attn"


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
def slowed(module, factor):
    """Add `factor` times the processor time of each forward call, whatever the machine's speed."""
    started = []

    def spin(*_):
        now = time.thread_time()
        end = now + factor * (now - started.pop())
        while time.thread_time() < end:
            pass

    with (
        module.register_forward_pre_hook(lambda *_: started.append(time.thread_time())),
        module.register_forward_hook(spin),
    ):
        yield


def trial(step, model, target, factor, first_load, second_load):
    def measure():
        return nbprof.measure(step, model, progress=False)

    with second_load():
        again = measure()
    with first_load():
        before = measure()
    with second_load(), slowed(model.get_submodule(target), factor):
        after = measure()
    comparison = nbprof.compare(before, after)
    df = comparison.df.set_index("path")
    path = f"{df.index[1]}.{target}"
    lineage = [df.index[0], *(row for row in df.index if f"{path}.".startswith(f"{row}."))]
    false = nbprof.compare(before, again).df.status.isin(["slower", "faster"]).mean()
    found = (df.status[lineage] == "slower").all()
    return {
        "Waiting for a core": fmean(after.summary.cpu_wait_ms or [math.nan])
        / after.summary.wall_ms,
        "Itself: over 5% flagged": false > 0.05,
        "30% slower: flagged": found,
        "Missed, with no note": not (found or comparison.notes),
        "Largest delta": df.cpu_self_ms_delta.idxmax() == path,
    }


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
    results = {}
    for name, step, model, target in workloads():
        df = nbprof.measure(step, model, warmup=3, progress=False).df.set_index("path")
        row = df.loc[f"{df.index[1]}.{target}"]
        factor = 0.3 * row.cpu_ms / row.cpu_fwd_ms
        for machine, loads in machines.items():
            trials = [trial(step, model, target, factor, *loads) for _ in range(options.trials)]
            results[machine, name] = pd.DataFrame(trials).mean()
    print(f"{options.trials} trials, {options.threads} thread(s), torch {torch.__version__}")
    print(pd.DataFrame(results).T.sort_index().to_string(float_format="{:.0%}".format))


if __name__ == "__main__":
    main()
