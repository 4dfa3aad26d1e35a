"""What stands above the tree: the header, a failure, findings, notes and the memory budget."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbprof.analysis.total_changes import total_changes
from nbprof.model.data import ProfileData
from nbprof.model.memory import POST_MORTEM, Held, in_use
from nbprof.model.notes import kind_of
from nbprof.model.schema import DEVICES
from nbprof.model.summary import KILLED
from nbprof.ui import total_memory
from nbprof.ui.view_model import ViewModel, format_value
from nbprof.units import format_bytes, format_error, format_interval, format_ms

_MODELS_OWN = "the weights, optimizer state and inputs that the models had already"
_OWNERS_SHOWN = 5
_MESSAGE_LENGTH = 300
_COUNTED = {
    "slower": "are slower",
    "faster": "are faster",
    "added": "only the later side has",
    "removed": "only the earlier side has",
    "replaced": "changed class",
    "reconfigured": "kept their class and changed their settings",
}


@dataclass(frozen=True)
class Fact:
    text: str
    help: str
    #: One of the few figures that lead the header.
    lead: bool = False
    #: It starts the header, so that the explorer's one line has it at any width.
    first: bool = False


@dataclass(frozen=True)
class Banner:
    """Why the profile is partial."""

    title: str
    path: str | None
    message: str
    #: After running out of memory with no post-mortem, the rows that held the most, with sizes.
    owners: list[tuple[str, str]]
    #: A post-mortem's account of the memory, and its cause with the remedy.
    held: Sequence[Held] = ()
    remedy: str = ""

    def __str__(self) -> str:
        where = f" in {self.path}" if self.path else ""
        owners = ", ".join(f"{path} ({size})" for path, size in self.owners)
        parts = [f"{self.title}{where}.", self.message, owners and f"Held the most: {owners}."]
        return " ".join(filter(None, [*parts, in_use(self.held), self.remedy]))


@dataclass(frozen=True)
class Share:
    """One entry of a memory budget."""

    label: str
    bytes: float | None
    help: str


def facts(model: ViewModel) -> list[Fact]:
    if model.is_comparison:
        return _compared_facts(model)
    profile, summary = model.profile, model.profile.summary
    wall = _wall_ms(profile)
    found = [Fact(format_ms(wall), "Wall time of the profiled code.", True)] if wall else []
    has_device = "cuda" in summary.memory or summary.accelerator != "cuda"
    for device, budget in sorted(summary.memory.items(), reverse=True):
        name = f"{model.device_name(device)} " if has_device else ""
        explanation = "The highest rise in tensor memory above its level at the start."
        found.append(Fact(f"{name}peak {format_bytes(budget.peak_bytes)}", explanation, True))
    if wall and summary.gpu_busy_ms:
        several = len(summary.gpu_busy_ms) > 1
        shares = ", ".join(
            f"{device} " * several + format_value(100 * busy / wall, "percent")
            for device, busy in summary.gpu_busy_ms.items()
        )
        explanation = "The share of wall time during which at least one kernel ran."
        name = "GPU" if summary.accelerator == "cuda" else model.device_name()
        found.append(Fact(f"{name} busy {shares}", explanation, True))
    if summary.runs > 1:
        found.append(Fact(f"mean of {summary.runs:,} runs", "Every figure is per run."))
    if model.ranks:
        found.append(Fact(_counted(len(model.ranks), "rank"), "The table is the mean of ranks."))
    elif summary.rank is not None:
        size = f" of {summary.world_size}" if summary.world_size else ""
        found.append(Fact(f"rank {summary.rank}{size}", "One process of a distributed job."))
    found += _machine(profile)
    if wall and summary.overhead_ms is not None and math.isfinite(summary.overhead_ms):
        found.append(_overhead(profile, summary.overhead_ms, wall))
    return found


#: A cell that is so short gets its overhead as a time, since a share would only alarm.
_MOST_PERCENT = 300


def _overhead(profile: ProfileData, inside_ms: float, wall_ms: float) -> Fact:
    pauses_ms = profile.summary.pause_ms
    if pauses_ms is None:
        percent = 100 * inside_ms / wall_ms
        explanation = f"The profiler's own cost, estimated at {format_ms(inside_ms)}."
    else:
        whole_ms = float(profile.steps["cpu_ms"].sum()) or wall_ms
        # The estimate can come near the whole of a very short cell.
        percent = 100 * (inside_ms + pauses_ms) / max(whole_ms - inside_ms, whole_ms / 10)
        explanation = (
            f"What profiling added to the code's own time: about {format_ms(inside_ms)} that is in "
            f"the figures, and {format_ms(pauses_ms)} of pauses that are not."
        )
    if percent > _MOST_PERCENT:
        return Fact(f"overhead about {format_ms(inside_ms + (pauses_ms or 0))}", explanation)
    return Fact(f"overhead {f'about {percent:.0f}%' if percent >= 1 else 'under 1%'}", explanation)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _wall_ms(profile: ProfileData) -> float | None:
    wall = profile.summary.wall_ms or float(profile.df["cpu_ms"].iloc[0])
    return wall if math.isfinite(wall) else None


def _machine(profile: ProfileData) -> list[Fact]:
    env = profile.env
    gpus = Counter(
        device.get("name") or device["device"]
        for device in env.get("devices") or []
        if device["device"] != "cpu"
    )
    names = [f"{count} × {name}" if count > 1 else name for name, count in gpus.items()]
    if not names and env.get("threads"):
        names = [f"CPU, {_counted(env['threads'], 'thread')}"]
    found = [Fact(name, "Where the code ran.") for name in names]
    if env.get("torch"):
        found.append(Fact(f"torch {env['torch'].partition('+')[0]}", f"torch {env['torch']}"))
    return found


def _compared_facts(model: ViewModel) -> list[Fact]:
    after, before = model.profiles
    if model.is_partial:
        return [Fact("No verdict, as a side did not finish", "The figures cover different work.")]
    found, status = _time_changes(model), model.texts("status")
    for device, budget in after.summary.memory.items():
        if earlier := before.summary.memory.get(device):
            name = f"{model.device_name(device)} peak "
            found += _change(name, "bytes", earlier.peak_bytes, budget.peak_bytes, "Peak memory.")
    device = "cuda" if "cuda" in after.summary.memory else "cpu"
    for total in total_changes(before.summary, after.summary, device)[:1]:
        name = f"{model.device_name(device)} total " if device == "cuda" else "total "
        older = "all older tensors" if device == "cuda" and not total.own else _MODELS_OWN
        found += _change(name, "bytes", total.before, total.after, f"The peak, and {older}.")
    if (error := after.summary.output_error_to(before.summary)) is not None:
        text = f"outputs differ by {format_error(error)}" if error else "same outputs"
        found.append(Fact(text, "The largest difference in the outputs, over their largest value."))
    counts = Counter(status)
    counts.update(replaced=len(model.replaced), reconfigured=len(model.reconfigured))
    found += [
        Fact(f"{counts[word]:,} {word}", f"Rows that {help}.")
        for word, help in _COUNTED.items()
        if counts[word]
    ]
    runs = f"{_counted(before.summary.runs, 'run')} before, {after.summary.runs:,} after"
    if before.summary.measured_with(after.summary):
        runs = f"{_counted(after.summary.runs, 'run')} each, in turn"
    return [*found, Fact(runs, "Repeats tell a change from noise.")]


def _time_changes(model: ViewModel) -> list[Fact]:
    """The run's host and kernel time, each followed by its own verdict."""
    walls = [_wall_ms(profile) or math.nan for profile in reversed(model.profiles)]
    host, kernels = ([model.values(key)[0] for key in model.keys(f"{d}_ms")[:2]] for d in DEVICES)
    found = []
    if overlapped := any(ms > 1.01 * wall for ms, wall in zip(host, walls, strict=True)):
        found += _change("", "ms", walls[0], walls[1], "Wall time.")
    times = {"cpu": ("all threads " * overlapped, host, "Time on the host.")}
    if model.resolve(None) == "cuda":
        times["cuda"] = ("kernels ", kernels, "Time in GPU kernels.")
    for device, (name, (old, new), explanation) in times.items():
        found += _change(name, "ms", old, new, explanation)
        low, high = (model.values(f"{device}_ratio_{end}")[0] for end in ("low", "high"))
        if not math.isnan(low):
            status = model.texts(f"{device}_status")[0] or model.texts("status")[0]
            verdict = f"{status} ({format_interval(low, high)})"
            found.append(Fact(verdict, "The verdict on that time, and its 95% interval.", True))
    return found


def _change(name: str, unit: str, old: float | None, new: float | None, help: str) -> list[Fact]:
    """Such as "peak 1.00 MiB → 2.00 MiB (+100%)", or nothing without both figures."""
    if old is None or new is None or not old + new > 0:
        return []
    text = f"{name}{format_value(old, unit)} → {format_value(new, unit)}"
    if old:
        text += f" ({format_value(100 * (new - old) / old, 'percent', signed=True)})"
    return [Fact(text, help, True)]


def banner(model: ViewModel) -> Banner | None:
    failures = [profile.summary.failure for profile in model.profiles]
    # Sides that ran in turn end together. The one that failed is the one that knows where.
    failure = max(filter(None, failures), key=lambda found: bool(found.path), default=None)
    if failure is None:
        return None
    title = "Partial profile"
    if model.is_comparison:
        title += "s" if all(failures) else " (after)" if failures[0] else " (before)"
    message = " ".join(failure.message.split())
    if len(message) > _MESSAGE_LENGTH:
        message = message[: _MESSAGE_LENGTH - 1] + "…"
    if account := failure.post_mortem:
        title += ": out of memory"
        return Banner(title, failure.path, account.request, [], account.held, account.remedy)
    if failure.out_of_memory:
        metrics = [] if model.is_comparison else model.metrics("memory")
        owners = model.owners(metrics[0].device, _OWNERS_SHOWN) if metrics else []
        sizes = [(path, format_bytes(size)) for path, size in owners]
        return Banner(f"{title}: out of memory", failure.path, message, sizes)
    interrupted = failure.type in ("KeyboardInterrupt", "CancelledError")
    cause = "interrupted" if interrupted else failure.type
    cause = "the process was killed" if failure.type == KILLED else cause
    return Banner(f"{title}: {cause}", failure.path, message, [])


def notes(model: ViewModel, view: str) -> list[str]:
    """The notes worth a warning. The routine ones are shown only where they apply."""
    summary = model.profile.summary
    routine = {*summary.missing.values(), summary.timeline_note}
    found = [note for note in model.result.notes if note not in routine]
    found = [note for note in found if kind_of(note) != POST_MORTEM]  # The banner has it.
    if model.metrics(view):
        on_gpu = bool(model.metrics("cuda")) or summary.accelerator != "cuda"
        applies = {"cuda": ["cuda"], "memory": ["memory", *["cuda_memory", "owners"] * on_gpu]}
        found += [summary.missing[key] for key in applies.get(view, []) if key in summary.missing]
    return list(dict.fromkeys(found))


def budget(model: ViewModel, device: str) -> list[Share]:
    """The total on `device` and its shares. Without one, the peak and the usual owners."""
    if shares := total_memory.shares(model, device):
        return [Share(*share) for share in shares]
    found = None if model.is_comparison else model.profile.summary.memory.get(device)
    if found is None:
        return []
    where = f" It was reached in {found.peak_path}." if found.peak_path else ""
    return [
        Share(
            "Peak",
            found.peak_bytes,
            "The highest rise above the starting level, which leaves out older parameters and "
            f"optimizer state.{where}",
        ),
        Share("Parameters", found.parameter_bytes, "The size of the models' parameters."),
        Share("Gradients", found.gradient_bytes, "The size of the parameters' gradients."),
        Share("Optimizer state", found.optimizer_bytes, "Such as Adam's two moments."),
        Share("Activations", found.activation_bytes, "What forward kept alive for backward."),
    ]


def budget_line(model: ViewModel, view: str) -> str:
    """The total's shares. Without one, the memory view has the peak and the usual owners."""
    metrics = model.metrics(view) if view == "memory" else []
    shares = budget(model, metrics[0].device) if metrics else []
    sizes = "  ·  ".join(f"{share.label} {format_bytes(share.bytes)}" for share in shares)
    return total_memory.line(model) or sizes
