"""The speed-up that `nbprof.tune` promises, beside that of its code when pasted in a new process.

    python -m tests.benchmarks.tuning [MODEL ...] [--modes inference training] [--seconds 10]

Each case is tuned in one process and checked in another. Both are forked from one that has only
imported the libraries. The check builds the model twice, pastes the code into one copy, and times
the two in turn with a clock of its own. Compiling is tried only with --seconds of about 100.
"""

import argparse
import multiprocessing
import statistics
import time

import torch

import nbprof
from tests.benchmarks.timing import ratios

_TEXT = "x = {'input_ids': (ids := torch.randint(1000, (2, 192))), 'labels': ids}"
_SIZES = "hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=8"
_EAGER = "attn_implementation='eager'"
#: Python that makes `model` and its arguments `x`.
MODELS = {
    "resnet": "model = vision.resnet18(num_classes=10); x = {'x': torch.randn(2, 3, 48, 48)}",
    "mobilenet": "model = vision.mobilenet_v2(num_classes=10, width_mult=0.5)\n"
    "x = {'x': torch.randn(2, 3, 64, 64)}",
    "gpt2": f"config = hf.GPT2Config(vocab_size=1000, n_embd=128, n_layer=2, n_head=8, {_EAGER})\n"
    f"model = hf.GPT2LMHeadModel(config); {_TEXT}",
    "bert": f"model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=1000, {_SIZES}, {_EAGER}))\n"
    + _TEXT,
    "llama": f"model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=1000, {_SIZES}, {_EAGER}))\n"
    + _TEXT,
    "vit": f"config = hf.ViTConfig(image_size=112, patch_size=8, {_SIZES}, {_EAGER})\n"
    "model = hf.ViTForImageClassification(config)\n"
    "x = {'pixel_values': torch.randn(2, 3, 112, 112), 'labels': torch.tensor([0, 1])}",
}
#: As first written: inference has no `no_grad`, and the optimizer has its defaults.
STEPS = {
    "inference": """
model.eval()
def step():
    out = model(**x)
    return getattr(out, "logits", out)
""",
    "training": """
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
def step():
    optimizer.zero_grad()
    out = model(**x)
    (out.loss if hasattr(out, "loss") else out.square().mean()).backward()
    optimizer.step()
    return getattr(out, "logits", out)
""",
}
CHECK_S = 3.0


def notebook(model, mode):
    import torchvision
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    namespace = {"torch": torch, "nbprof": nbprof, "hf": transformers, "vision": torchvision.models}
    exec(f"{MODELS[model]}\n{STEPS[mode]}\nstep()", namespace)
    return namespace


def promise(model, mode, seconds):
    torch.set_num_threads(1)
    namespace = notebook(model, mode)
    exec(f"result = nbprof.tune(step, seconds={seconds}, progress=False)", namespace)
    result = namespace["result"]
    chosen = " + ".join(result.df.change[result.df.chosen]) or "nothing"
    return chosen, result.speedup, result.interval, result.code


def check(model, mode, code):
    """Each side's times, and how far their outputs differ with dropout off."""
    torch.set_num_threads(1)
    sides = [notebook(model, mode), notebook(model, mode)]
    exec(code, sides[1])
    threads = 1, torch.get_num_threads()
    # With one thread, its own time leaves out the waits for a core, as the promise does.
    clock = time.thread_time if threads[1] == 1 else time.perf_counter
    outputs = []
    for side in sides:
        was_training = side["model"].training
        out = side["model"].eval()(**side["x"])
        outputs.append(getattr(out, "logits", out).detach().float())
        side["model"].train(was_training)
        side["step"]()
    error = float((outputs[1] - outputs[0]).abs().max() / outputs[0].abs().max())

    times, end = ([], []), time.perf_counter() + CHECK_S
    while len(times[0]) < 6 or time.perf_counter() < end:
        for number in (0, 1)[:: 1 if len(times[0]) % 2 else -1]:
            torch.set_num_threads(threads[number])
            sides[number]["step"]()
            start = clock()
            sides[number]["step"]()
            times[number].append(clock() - start)
    return times, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    families = ("gpt2", "bert", "llama", "vit")
    context.set_forkserver_preload(
        ["nbprof.tuning.search", "torchvision"]
        + [f"transformers.models.{name}.modeling_{name}" for name in families]
    )
    print("| Model | Mode | Recommended | Promised (95%) | Pasted (quartiles) | Gap | Error |")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for model in options.models:
            for mode in options.modes:
                found = pool.apply(promise, (model, mode, options.seconds))
                chosen, speedup, (low, high), code = found
                times, error = pool.apply(check, (model, mode, code))
                measured = statistics.median(a / b for a, b in zip(*times, strict=True))
                print(
                    f"| {model} | {mode} | {chosen} | {speedup:.2f} ({low:.2f}–{high:.2f}) | "
                    f"{ratios(*times)} | {speedup / measured - 1:+.0%} | {error:.1g} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
