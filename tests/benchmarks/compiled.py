"""How much of a compiled model's time reaches its layers, and what recording that costs.

python -m tests.benchmarks.compiled [--rounds N] [--only WORKLOAD]

Most of a first run is Inductor's compiling, which its disk cache saves later ones.
"""

import argparse
import time
from contextlib import nullcontext

import torch
import torchvision
import transformers

import nbprof
from tests.benchmarks.timing import interleaved, ratios


def gpt2_training():
    config = transformers.GPT2Config(n_layer=4, use_cache=False)
    model = torch.compile(transformers.GPT2LMHeadModel(config))
    tokens = torch.randint(config.vocab_size, (1, 128))

    def run():
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()

    return run, "GPT2Block"


def resnet_inference():
    model = torch.compile(torchvision.models.resnet18().eval())
    images = torch.randn(8, 3, 224, 224)
    return torch.no_grad()(lambda: model(images)), "BasicBlock"


WORKLOADS = {"gpt2": gpt2_training, "resnet": resnet_inference}


def shares(profile, block):
    """Of the compiled time: all that is below the blocks' rows or in a layer outside any block,
    and what is below the blocks' rows as a share of the blocks' own totals."""
    df = profile.df
    blocks = df[df.type == block]
    below = df.path.str.startswith(tuple(blocks.path + "."))
    is_layer = ~df.path.isin(df.parent) & (df.depth > 1)
    whole = df.cpu_ms[df.kind == "compiled"].sum()
    return (
        df.cpu_self_ms[below | is_layer].sum() / whole,
        df.cpu_self_ms[below].sum() / blocks.cpu_ms.sum(),
    )


def seconds(run, around):
    with around():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", choices=WORKLOADS)
    options = parser.parse_args()
    print("| Workload | In layers | Of the blocks' time, below their rows | Run time / plain |")
    print("|---|---|---|---|")
    for name, make in WORKLOADS.items():
        if options.only not in (None, name):
            continue
        run, block = make()
        run()
        contenders = {"plain": nullcontext, "nbprof": nbprof.profile}
        times = interleaved(
            {key: lambda a=around, r=run: seconds(r, a) for key, around in contenders.items()},
            options.rounds,
        )
        profile = nbprof.measure(run, repeat=3, progress=False)
        assert profile.compiles.empty
        placed, inner = shares(profile, block)
        print(
            f"| {name} | {placed:.0%} | {inner:.0%} | {ratios(times['nbprof'], times['plain'])} |"
        )


if __name__ == "__main__":
    main()
