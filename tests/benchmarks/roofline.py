"""The roofline's rates, as a ratio to timing the same operators alone.

python -m tests.benchmarks.roofline [--device cuda]
"""

import argparse
import statistics
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.benchmark import Timer

import nbprof
from tests.benchmarks.timing import interleaved, ratios

CALLS, ROUNDS = 3, 9


def cases(device):
    """Each layer, its input, the operator alone, and its FLOPs or else its bytes, by hand."""
    for batch, width in ((1024, 1024), (256, 256), (1, 4096)):
        layer, x = nn.Linear(width, width).to(device), torch.randn(batch, width, device=device)
        alone = partial(torch.addmm, layer.bias, x, layer.weight.T)
        yield f"Linear({width}, {width}), batch {batch}", layer, x, alone, 2 * batch * width**2
    layer, x = nn.Conv2d(64, 64, 3, padding=1).to(device), torch.randn(8, 64, 56, 56, device=device)
    alone = partial(F.conv2d, x, layer.weight, layer.bias, padding=1)
    yield "Conv2d(64, 64, 3), 8 × 56 × 56", layer, x, alone, 2 * x.numel() * 64 * 9
    x = torch.randn(2**25, device=device)
    yield "ReLU in place, 128 MiB", nn.ReLU(inplace=True), x, x.relu_, 2 * x.nbytes


def profiled(layer, x):
    with nbprof.profile(layer, ops=True) as p:
        for _ in range(CALLS):
            layer(x)
    row, time = p.roofline().iloc[1], p.df.iloc[1]["cuda_ms" if x.is_cuda else "cpu_ms"]
    return row.flops_per_s or 1e3 * row.bytes / time, row


def timed(alone, work):
    timer = Timer("alone()", globals={"alone": alone}, num_threads=torch.get_num_threads())
    return work / timer.timeit(CALLS).mean, None


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    print("| Layer | Rate / rate alone | Efficiency | Bound |\n|---|---|---|---|")
    for name, layer, x, alone, work in cases(parser.parse_args().device):
        contenders = {"nbprof": partial(profiled, layer, x), "alone": partial(timed, alone, work)}
        results = interleaved(contenders, ROUNDS)
        rates, rows = zip(*results["nbprof"], strict=True)
        ratio = ratios(rates, [rate for rate, _ in results["alone"]])
        efficiency = statistics.median(row.efficiency for row in rows)
        bound = statistics.mode(row.bound for row in rows)
        print(f"| {name} | {ratio} | {efficiency:.0%} | {bound} |")


if __name__ == "__main__":
    main()
