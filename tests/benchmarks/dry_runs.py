"""A dry run's total against a real run's on the host, and what a dry step of a 7B model costs.

python -m tests.benchmarks.dry_runs [7b | zoo | unseen | MODEL...]
"""

import sys
import time
import warnings

import torch

import nbprof
from nbprof.units import format_bytes
from tests.capture.test_zoo import (
    IMAGES,
    SEQ2SEQ,
    SMALL,
    TOKENS,
    WORDS,
    ZOO,
    from_timm,
    hugging,
    tensors,
    transformers,
    vision,
)

LONG = torch.arange(4 * 128).reshape(4, 128) % 61 + 3
TEXT = {"input_ids": LONG, "labels": LONG}
GROUPED = SMALL | WORDS | {"num_key_value_heads": 2}

#: Models that dry runs were not developed on.
UNSEEN = {
    "mnasnet": vision("mnasnet0_5"),
    "googlenet": vision("googlenet", aux_logits=False, init_weights=False),
    "poolformer": from_timm("poolformer_s12"),
    "pvt": from_timm("pvt_v2_b0"),
    "qwen2": hugging("Qwen2ForCausalLM", TEXT, **GROUPED),
    "gemma2": hugging("Gemma2ForCausalLM", TEXT, head_dim=8, **GROUPED),
    "gpt_neox": hugging("GPTNeoXForCausalLM", TEXT, **SMALL, **WORDS),
    "roberta": hugging("RobertaForMaskedLM", TEXT, **SMALL, **WORDS),
    "pegasus": hugging("PegasusForConditionalGeneration", TEXT, **SEQ2SEQ),
    "clip": hugging(
        "CLIPModel",
        {"input_ids": TOKENS, "pixel_values": IMAGES, "return_loss": True},
        text_config=SMALL | WORDS,
        vision_config=SMALL | {"image_size": 64, "patch_size": 8},
    ),
}


def total(model, inputs, dry):
    """Two training steps with AdamW."""
    with nbprof.profile(dry=dry) as p:
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            sum(x.mean() for x in tensors(model(**inputs)) if x.requires_grad).backward()
            optimizer.step()
    return p.summary.memory["cpu"].total_bytes


def accuracy(models):
    close = 0
    for name, (make, inputs) in models.items():
        torch.manual_seed(0)
        model = make().train()
        try:
            found = total(model, inputs, dry=True)
        except Exception as error:
            print(f"{name:14} {type(error).__name__}: {error}", flush=True)
            continue
        truth = total(model, inputs, dry=False)
        close += abs(found / truth - 1) <= 0.02
        print(f"{name:14} {format_bytes(truth):>10} {found / truth - 1:+8.2%}", flush=True)
    print(f"{close} of {len(models)} are within 2%.")


def seven_billion():
    """The model is made in the run, and takes one step."""
    make = transformers.LlamaForCausalLM
    start, cpu_start = time.perf_counter(), time.process_time()
    before = peak_resident()
    with nbprof.profile(dry=True, device="A100-80GB") as p:
        model = make(transformers.LlamaConfig()).to("cuda", torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.zeros(1, 2048, dtype=torch.long, device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    added = format_bytes(peak_resident() - before)
    print(p.to_text(depth=1))
    print(f"7B: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), and {added} more memory.", flush=True)


def peak_resident():
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    words = sys.argv[1:] or ["7b", "zoo", "unseen"]
    if "7b" in words:
        seven_billion()
    groups = {"zoo": ZOO, "unseen": UNSEEN}
    names = [name for word in words if word != "7b" for name in groups.get(word, [word])]
    if names:
        accuracy({name: (ZOO | UNSEEN)[name] for name in names})
