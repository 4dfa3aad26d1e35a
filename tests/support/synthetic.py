"""Profiles built from given times, for tests that need exact figures and no model."""

import math

import numpy as np
from hypothesis import strategies as st

from nbprof.analysis.repeats import mean_of_runs
from nbprof.model import schema
from nbprof.model.summary import Summary
from nbprof.result import Profile

#: Self times in milliseconds. The steps of a path are separated by "/".
NET = {
    "net": 0.2,
    "net/stem": 8.0,
    "net/blocks": 0.1,
    **{f"net/blocks/{n}": 0.1 for n in range(11)},
    **{f"net/blocks/{n}/fc": 3.0 + n / 7 for n in range(11)},
    **{f"net/blocks/{n}/act": 0.3 for n in range(11)},
    "net/head": 2.5,
}


def make_profile(
    self_ms, *, root_ms=0.5, columns=None, comm_ms=None, preempted_ms=None, env=None, **summary
):
    """A profile with these self times. `columns` maps a column to values for some rows.

    `preempted_ms` has the part of some self times that was spent waiting for a core.
    """
    self_ms = {"": root_ms, **self_ms}
    children = {key: [] for key in self_ms}
    for key in list(self_ms)[1:]:
        children[key.rpartition("/")[0]].append(key)
    table, comm = [], []

    def add(key, parent, depth):
        path = key.replace("/", ".") or schema.ROOT
        row = {name: math.nan if kind is float else None for name, kind in schema.TABLE.items()}
        row |= {"path": path, "parent": parent, "name": key.rpartition("/")[2] or path}
        row |= {"depth": depth, "calls": 1, "kind": "module" if key else "root"}
        row |= {"type": "Block" if children[key] else "Linear", "input_shapes": "[8, 16]"}
        table.append(row)
        comm.append(detail := dict.fromkeys(schema.DETAILS, math.nan) | {"path": path})
        below = [add(child, path, depth + 1) for child in children[key]]
        total = self_ms[key] + sum(ms for ms, _ in below)
        detail["cpu_comm_ms"] = (comm_ms or {}).get(key, 0) + sum(ms for _, ms in below)
        row |= {"cpu_ms": total, "cpu_self_ms": self_ms[key]}
        row |= {"cpu_fwd_ms": total * 0.75, "cpu_bwd_ms": total * 0.25}
        row |= {"cpu_alloc_bytes": 4096.0 * (len(table) - table.index(row)), "params": 1234.0}
        if preempted_ms is not None:
            inside = (ms for other, ms in preempted_ms.items() if is_within(other, key))
            waited = detail["preempted_ms"] = sum(inside)
            row["cpu_bwd_ms"] = (total - waited) * 0.25
            row["cpu_fwd_ms"] = total - row["cpu_bwd_ms"]
        row |= {name: values[key] for name, values in (columns or {}).items() if key in values}
        return total, detail["cpu_comm_ms"]

    total, _ = add("", None, 0)
    details = {name: [row[name] for row in comm] for name in schema.DETAILS}
    details |= {
        n: [None] * len(comm) for n, t in schema.DETAILS.items() if t is str and n != "path"
    }
    return Profile(
        df={name: [row[name] for row in table] for name in schema.TABLE},
        details=details,
        env={"torch": "2.5.0", "threads": 4, **(env or {})},
        summary=Summary(wall_ms=total, **summary),
    )


def is_within(key, outer):
    return not outer or f"{key}/".startswith(f"{outer}/")


def mean_of(runs):
    return Profile._of(mean_of_runs(runs))


def scaled(self_ms, factor):
    return {key: ms * factor for key, ms in self_ms.items()}


def noisy_runs(self_ms, seed, *, repeat=10, speed=1.0, busy=False, gpu=False, **options):
    """Repeats with jitter on each row and each run. A busy machine adds drift and waits.

    With `gpu`, these are the times of the kernels, and the host's are steady.
    """
    rng = np.random.default_rng(seed)
    runs = []
    for _ in range(repeat):
        drift = speed * rng.lognormal(0, 0.15 if busy else 0.02)
        times = {key: ms * drift * rng.lognormal(0, 0.03) for key, ms in self_ms.items()}
        if busy:
            waits = {key: 4 * rng.poisson(ms / 40) for key, ms in times.items()}
            times = {key: ms + waits[key] for key, ms in times.items()}
            options["preempted_ms"] = None if gpu else waits
        run = make_profile(dict.fromkeys(self_ms, 0.01) if gpu else times, **options)
        if gpu:
            kernels = make_profile(times, root_ms=0).df
            run.df[["cuda_ms", "cuda_self_ms"]] = kernels[["cpu_ms", "cpu_self_ms"]]
        runs.append(run)
    return mean_of(runs)


def with_stalls(self_ms, stalled, pairing="one sitting"):
    """20 even runs. Each of those in `stalled` sleeps in the stem, and adds 91% to NET's mean."""
    slow = self_ms | {"net/stem": self_ms["net/stem"] + 0.91 * 20 * sum(NET.values())}
    runs = [slow if run in stalled else self_ms for run in range(20)]
    return mean_of([make_profile(run, pairing=pairing) for run in runs])


def flagged(comparison, *statuses):
    df = comparison.df
    return df.path[df.status.isin(statuses or ["slower", "faster"])].tolist()


@st.composite
def trees(draw, names=None):
    """Self times of a random tree."""
    names = st.sampled_from("abcd") if names is None else names
    keys = ["net"]
    for _ in range(draw(st.integers(0, 8))):
        keys.append(f"{draw(st.sampled_from(keys))}/{draw(names)}")
    return {key: draw(st.floats(0, 1e4)) for key in dict.fromkeys(keys)}
