"""Run time and time to the table, for nbprof and torch.profiler, as ratios to the plain model.

python -m tests.benchmarks.overhead [--rounds N] [--only WORKLOAD] [--no-peers]
"""

import argparse
import gc
import os
import statistics
import time
from functools import partial

import torch
import torchvision
import transformers
from torch import nn

import nbprof
from tests.benchmarks.timing import interleaved, ratios


def inference(function, *args, **kwargs):
    def run():
        with torch.no_grad():
            function(*args, **kwargs)

    return run


def gpt2(layers):
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=128, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def resnet():
    return inference(torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224))


def train():
    model, tokens = gpt2(6), torch.randint(1000, (2, 64))
    optimizer = torch.optim.AdamW(model.parameters())

    def run():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def generate():
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return inference(gpt2(12).eval().generate, torch.randint(1, 1000, (1, 8)), **options)


def tiny():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(500)])
    x = torch.randn(4, 16)
    return inference(lambda: [model(x) for _ in range(5)])


WORKLOADS = {"resnet": resnet, "train": train, "generate": generate, "tiny": tiny}
STACKS = "torch.profiler, stacks"


def plain(run):
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start,) * 2


def profiled(run, profiler, table):
    """Seconds inside the `with` block, and from before it until the table exists."""
    start = time.perf_counter()
    with profiler() as p:
        body, _ = plain(run)
    table(p)
    return body, time.perf_counter() - start


def recorded(native=True, **options):
    os.environ["NBPROF_NATIVE"] = str(int(native))
    return nbprof.profile(**options)


def contenders(run, peers):
    def ours(**options):
        return partial(profiled, run, partial(recorded, **options), lambda p: p.df)

    def theirs(**options):
        profiler = partial(torch.profiler.profile, profile_memory=True, **options)
        return partial(profiled, run, profiler, lambda p: p.key_averages().table())

    light = {
        "plain": partial(plain, run),
        "nbprof": ours(),
        "nbprof, ops=True": ours(ops=True),
        "nbprof on Kineto": ours(native=False),
    }
    heavy = {
        "plain": partial(plain, run),
        "nbprof, ops=True": ours(ops=True),
        "nbprof on Kineto, ops=True": ours(native=False, ops=True),
        "torch.profiler": theirs(),
        STACKS: theirs(with_stack=True),
    }
    return [light, heavy] if peers else [light]


def estimated(run):
    """The ratio to plain that the header's estimate of the overhead implies."""
    with recorded() as p:
        run()
    summary = p.summary
    return (summary.wall_ms + summary.pause_ms) / max(summary.wall_ms - summary.overhead_ms, 1e-9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="a twelfth as many for the peers")
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one thread. Ratios to plain: median (quartiles).")
    for name in [options.only] if options.only else WORKLOADS:
        torch.manual_seed(0)
        run = WORKLOADS[name]()
        groups = contenders(run, not options.no_peers)
        gc.collect()
        gc.freeze()  # Or the collection between runs would take longer than they do.
        # The peers' large heaps slow whatever runs next, so they have rounds of their own.
        for group, rounds in zip(
            groups, (options.rounds, max(options.rounds // 12, 2)), strict=False
        ):
            results = interleaved(group, rounds)
            base = [body for body, _ in results.pop("plain")]
            title = f"{name}: {statistics.median(base) * 1e3:.0f} ms, {rounds} rounds"
            print(f"\n{title:<32}{'run':<22}to the table")
            for contender, times in results.items():
                body, table = zip(*times, strict=True)
                print(f"  {contender:<30}{ratios(body, base):<22}{ratios(table, base)}", flush=True)
            if STACKS in results:
                theirs = [table for _, table in results[STACKS]]
                sooner = ratios(theirs, [table for _, table in results["nbprof, ops=True"]])
                print(f"  nbprof, ops=True: {sooner} times sooner than with stacks")
        estimate = statistics.median(estimated(run) for _ in range(5))
        print(f"  {'run, by nbprof’s estimate':<30}{estimate:.2f}")


if __name__ == "__main__":
    main()
