"""Profiles with round figures, so that a test can state what every view must show."""

import math

import numpy as np
import pandas as pd

from nbprof.model import schema
from nbprof.model.summary import MemoryBudget, Summary
from nbprof.result import Profile

MIB = 2**20
NO_GPU = "No GPU was used, so there are no CUDA times."
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    "=1+1",
    "'@SUM(A1)",
    'say "a,b"',
    "$x^2$",
    "two\nlines\x1b[31m",
    "__proto__",
    "模型",
]


def node(name, type_, *children, kind="module", fwd=0.0, bwd=0.0, mib=0.0, params=0, calls=1):
    """A row with its own forward and backward time, memory and parameters."""
    own = {"fwd": fwd, "bwd": bwd, "mib": mib, "params": params}
    total = {key: own[key] + sum(child["total"][key] for child in children) for key in own}
    facts = {"name": name, "type": type_, "kind": kind, "calls": calls}
    return {"facts": facts, "own": own, "total": total, "children": children}


def table(*top, gpu=False):
    """The table of these top-level nodes. On the GPU, a row takes a tenth of its backward time."""
    rows = []

    def add(item, parent, depth):
        name = item["facts"]["name"]
        path = f"{parent}.{name}" if depth > 1 else name
        own, total = item["own"], item["total"]
        row = dict.fromkeys(schema.TABLE, math.nan) | item["facts"]
        row |= {"path": path, "parent": parent, "depth": depth}
        row |= {"input_shapes": "[8, 16]", "output_shapes": "[8, 32]"}
        row |= {"cpu_fwd_ms": total["fwd"], "cpu_bwd_ms": total["bwd"]}
        row |= {"cpu_ms": total["fwd"] + total["bwd"], "cpu_self_ms": own["fwd"] + own["bwd"]}
        if gpu:
            row |= {"cuda_ms": total["bwd"] / 10, "cuda_self_ms": own["bwd"] / 10}
            row |= {"cuda_fwd_ms": total["bwd"] / 10, "cuda_bwd_ms": 0.0}
        scales = {"alloc": 4, "freed": 3, "peak": 2, "at_peak": 1, "held": 0.5}
        row |= {f"cpu_{part}_bytes": total["mib"] * MIB * k for part, k in scales.items()}
        row |= {"params": float(total["params"]), "param_bytes": 4.0 * total["params"]}
        row |= {"flops": 2e6 * total["params"]}
        rows.append(row)
        for child in item["children"]:
            add(child, path, depth + 1)

    add(node(schema.ROOT, None, *top, kind="root", fwd=1.0), None, 0)
    return pd.DataFrame(rows)


def layer(name, slowdown=1):
    attention = node(
        "attn", "Attention", node("proj", "Linear", fwd=1, bwd=2, mib=1, params=100), fwd=1
    )
    mlp = node(
        "mlp",
        "MLP",
        node("fc", "Linear", fwd=2 * slowdown, bwd=3 * slowdown, mib=2, params=400),
        node("act", "GELU", fwd=0.5, bwd=0.5, mib=3),
    )
    return node(name, "Layer", attention, mlp)


def decoder_table(layers=4, slow=2, slowdown=3, gpu=False):
    """Each layer takes 10 ms, apart from layer `slow`, which by default takes 20."""
    stack = [layer(str(n), slowdown if n == slow else 1) for n in range(layers)]
    model = node(
        "model",
        "Decoder",
        node("embed", "Embedding", fwd=1, bwd=1, mib=30, params=1000),
        node("layers", "ModuleList", *stack, kind="container", calls=0),
        node("head", "Linear", fwd=4, bwd=8, mib=6, params=1000),
    )
    return table(model, node("AdamW.step", "AdamW", kind="optimizer", fwd=15), gpu=gpu)


def frame(name, rows):
    """A frame from rows that give its first columns."""
    return pd.DataFrame(rows, columns=list(schema.FRAMES[name].columns)[: len(rows[0])])


def profile_of(df, notes=(), frames=None, **summary):
    return Profile(
        df=df,
        notes=[*notes, *summary.get("missing", {}).values()],
        env={"torch": "2.5.0+cpu", "threads": 4, "devices": []},
        summary=Summary(wall_ms=df.cpu_ms[0], **summary),
        **(frames or {}),
    )


def waiting_in(df, path):
    """Details in which this row waits for the GPU for a tenth of the run, which is a finding."""
    around = [path == other or path.startswith(f"{other}.") for other in df.path]
    around[0] = True
    return {"syncs": np.where(around, 1.0, 0), "sync_ms": np.where(around, df.cpu_ms[0] / 10, 0)}


def decoder(gpu=False, notes=(), waits=False, failure=None, **shape):
    """An 80 ms training step with every frame filled in."""
    df = decoder_table(gpu=gpu, **shape)
    details = pd.DataFrame({"path": df.path}).reindex(columns=list(schema.DETAILS))
    details = details.assign(
        extra_repr="bias=True",
        source_file="models/decoder.py",
        source_line=42.0,
        input_dtypes="float32",
        output_dtypes="bfloat16",
        first_call_ms=7.0,
        later_call_ms=3.0,
        **(waiting_in(df, "model.layers.0.attn.proj") if waits else {}),
    )
    spans = [
        ("model", "forward", "cpu", "main thread", 0.0, 30.0),
        ("model.embed", "forward", "cpu", "main thread", 0.0, 1.0),
        ("model.head", "forward", "cpu", "main thread", 25.0, 4.0),
        ("model.head", "backward", "cpu", "thread 2", 30.0, 8.0),
        *[("model.head", "forward", "cuda", "GPU 0 stream 7", 26.0, 0.8)] * gpu,
    ]
    ops = [
        ("model.head", "aten::addmm", "forward", 1, 4.0, math.nan, 1e9),
        ("model.head", "aten::mm", "backward", 2, 8.0, math.nan, 1e9),
        ("model.embed", "aten::mm", "backward", 1, 1.0, math.nan, 1e9),
        *[("model.head", "void gemm<float>", "forward", 3, math.nan, 0.8, math.nan)] * gpu,
    ]
    peak = df.cpu_at_peak_bytes[0]
    points = [
        ("cpu", 0.0, 0.0, schema.ROOT),
        ("cpu", 1.0, 30.0 * MIB, "model.embed"),
        ("cpu", 28.0, peak, "model.head"),
        ("cpu", 70.0, 2.0 * MIB, "AdamW.step"),
    ]
    frames = {"details": details} | {
        name: frame(name, rows)
        for name, rows in [("timeline", spans), ("ops", ops), ("memory_timeline", points)]
    }
    return profile_of(
        df,
        notes,
        frames,
        overhead_ms=1.6,
        failure=failure,
        gpu_busy_ms={"cuda:0": 20.0} if gpu else {},
        missing={} if gpu else {"cuda": NO_GPU},
        memory={"cpu": MemoryBudget(peak, 28.0, "model.head", 8 * MIB, 8 * MIB, None, 30 * MIB)},
    )


def hostile():
    """Every piece of text that a profile can hold is an attempt at markup or a formula."""
    leaves = [node(name, name, fwd=1 + n, mib=1) for n, name in enumerate(HOSTILE)]
    df = table(node("m", HOSTILE[0], *leaves))
    attack, path = HOSTILE[0], f"m.{HOSTILE[0]}"
    frames = {
        "details": pd.DataFrame(
            {"path": df.path, "extra_repr": attack, "source_file": attack} | waiting_in(df, path)
        ),
        "ops": frame("ops", [(path, attack, "forward", 1, 1.0, math.nan, 0.0)]),
        "timeline": frame("timeline", [(path, "forward", "cpu", attack, 0.0, 1.0)]),
    }
    return profile_of(df, [attack], frames)


def two_ranks():
    """Rank 1 is slow in its layer 2, and rank 0 is not."""
    ranks = [decoder_table(slowdown=1 + 4 * rank).assign(rank=rank) for rank in (0, 1)]
    return profile_of(decoder_table(), frames={"ranks": pd.concat(ranks, ignore_index=True)})


def wide(rows, fan_out=8):
    """A balanced tree of `rows` rows, whose times all differ."""

    def grow(n):
        below = range(n * fan_out + 1, min((n + 1) * fan_out + 1, rows - 1))
        type_ = f"Block{n % 7}" if below else ("Linear", "Conv2d", "Norm")[n % 3]
        own = {"fwd": 1 + n * 37 % 101 / 7, "bwd": n * 53 % 103 / 3, "mib": n % 13, "params": n}
        return node(f"m{n}", type_, *map(grow, below), **own)

    return profile_of(table(grow(0), gpu=True))
