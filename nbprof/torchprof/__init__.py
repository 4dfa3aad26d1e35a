"""torchprof's two interfaces, 0.1 and 1.x, each on one capture of the real forward pass."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from types import TracebackType
from typing import Any, NamedTuple

import pandas as pd
from torch import nn

from nbprof import result
from nbprof.capture.backend.accelerators import CUDA
from nbprof.capture.session import Capture, CertainExit
from nbprof.errors import ProfileError
from nbprof.torchprof.events import Events, as_events
from nbprof.torchprof.table import Line, format_memory, format_time, tree_table

__all__ = ["LatencyObserver", "Profile", "Trace"]

Path = tuple[str, ...]


class Trace(NamedTuple):
    """A module and its place in the model, such as `("AlexNet", "features", "0")`."""

    path: Path
    leaf: bool
    module: nn.Module


class _Figures(NamedTuple):
    """A module's forward pass in microseconds and bytes, in the order of torchprof's columns."""

    self_cpu: float
    cpu: float
    self_cuda: float
    cuda: float
    self_cpu_memory: float
    cpu_memory: float
    self_cuda_memory: float
    cuda_memory: float
    calls: float


class LatencyObserver:
    """torchprof 0.1: the latency of each module. The model runs once, not once per module."""

    def __init__(self, module: nn.Module, use_cuda: bool = False) -> None:
        _check(module, use_cuda)
        self.module = module
        self.use_cuda = use_cuda
        #: The last measurement, as an nbprof profile.
        self.result: result.Profile | None = None
        self._latencies: list[tuple[list[str], tuple[float, float]]] = []

    def measure_latency(
        self, module_input: Any, name: str | None = None
    ) -> list[tuple[list[str], tuple[float, float]]]:
        """Run the model on the input, and list `(path, (cpu_us, cuda_us))` in tree order.

        As in torchprof, `cuda_us` is 0 without `use_cuda`.
        """
        name = name or type(self.module).__name__
        capture = Capture({name: self.module}, memory=False)
        with capture as profile:
            self.module(module_input)
        self.result = profile
        traces = list(_walk(self.module, (name,)))
        times = _forward_times(traces, _rows_of(traces, capture), profile.df)
        self._latencies = [
            (list(path), (cpu, cuda if self.use_cuda else 0.0))
            for path, (_, cpu, _, cuda, _) in times.items()
        ]
        return list(self._latencies)

    def __str__(self) -> str:
        lines = [
            Line(len(path) - 1, path[-1], [format_time(us) for us in times])
            for path, times in self._latencies
        ]
        return tree_table(["CPU Time", "CUDA Time"], lines, indent=3, align=">")


class Profile:
    """torchprof 1.x: a context manager that profiles the model's forward calls by module.

    A module's total includes its children and its self time does not. `result` has the whole
    measurement as an nbprof profile, with the backward pass too.
    """

    def __init__(
        self,
        model: nn.Module,
        enabled: bool = True,
        use_cuda: bool = False,
        profile_memory: bool = False,
        paths: Iterable[Sequence[str]] | None = None,
    ) -> None:
        _check(model, use_cuda and enabled)
        self._model = model
        self.enabled = enabled
        self.use_cuda = use_cuda
        self.profile_memory = profile_memory
        self.paths = None if paths is None else [tuple(path) for path in paths]
        self.entered = self.exited = False
        self.traces: tuple[Trace, ...] = ()
        self.result: result.Profile | None = None
        self._rows: dict[Path, list[str]] = {}
        self._events: dict[Path, list[Events]] = {}

    @cached_property
    def _capture(self) -> Capture:
        models = {type(self._model).__name__: self._model}
        return Capture(models, memory=self.profile_memory, ops=True, keep_op_calls=True)

    def _end_with(self, handle: object) -> None:
        if self.enabled:
            self._capture._end_with(handle)

    def __enter__(self) -> Profile:
        if not self.enabled:
            return self
        if self.entered:
            raise RuntimeError("A torchprof Profile runs once. Make a new one.")
        name = type(self._model).__name__
        self.traces = tuple(_walk(self._model, (name,)))
        if unknown := set(self.paths or ()) - {trace.path for trace in self.traces}:
            warnings.warn(
                f"No module has the path {min(unknown, key=str)}. A path starts with {name!r}.",
                stacklevel=2,
            )
        self._capture.start()
        self.entered = True
        return self

    @CertainExit
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.entered and not self.exited:
            self._capture.stop(error)
            self.result = self._capture.profile
            self._rows = _rows_of(self.traces, self._capture)
            self.exited = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def __str__(self) -> str:
        return self.display()

    def raw(self) -> tuple[tuple[Trace, ...], dict[Path, list[Events]]] | None:
        """Every module's trace, and one list of operator events for each call of a chosen one.

        The chosen modules are those in `paths` or, by default, those without children.
        """
        if not self.exited:
            return None
        events: dict[Path, list[Events]] = defaultdict(list)
        for trace in self.traces:
            if self._is_chosen(trace) and (calls := self._calls(trace.path)):
                events[trace.path] = calls
        return self.traces, events

    def display(self, show_events: bool = False) -> str:
        """The tree as a table. With `show_events`, each chosen module's operators are under it."""
        if self.result is None:
            return "<unfinished torchprof.profile>"
        times = _forward_times(self.traces, self._rows, self.result.df)
        memory = self._memory() if self.profile_memory else {}
        cuda, cpu_memory = self.use_cuda, self.profile_memory
        columns = {
            "Self CPU total": (True, format_time),
            "CPU total": (True, format_time),
            "Self CUDA total": (cuda, format_time),
            "CUDA total": (cuda, format_time),
            "Self CPU Mem": (cpu_memory, format_memory),
            "CPU Mem": (cpu_memory, format_memory),
            "Self CUDA Mem": (cuda and cpu_memory, format_memory),
            "CUDA Mem": (cuda and cpu_memory, format_memory),
            "Number of Calls": (True, "{:.0f}".format),
        }

        def cells(figures: _Figures) -> list[str]:
            pairs = zip(columns.values(), figures, strict=True)
            return [write(value) for (shown, write), value in pairs if shown]

        lines = []
        for trace in self.traces:
            depth, chosen = len(trace.path) - 1, self._is_chosen(trace)
            *time, calls = times[trace.path]
            figures = _Figures._make([*time, *memory.get(trace.path, [0] * 4), calls])
            shown = chosen or self.paths is None
            lines.append(Line(depth, trace.path[-1], cells(figures) if shown else []))
            if show_events and chosen:
                operators = _by_operator(self._calls(trace.path))
                lines += [Line(depth + 1, name, cells(sums)) for name, sums in operators.items()]
        headings = [heading for heading, (shown, _) in columns.items() if shown]
        return tree_table(headings, lines, indent=1, align="<")

    def _is_chosen(self, trace: Trace) -> bool:
        return trace.leaf if self.paths is None else trace.path in self.paths

    def _calls(self, path: Path) -> list[Events]:
        if path not in self._events:
            self._events[path] = [
                as_events(call, self.use_cuda, self.profile_memory)
                for row in self._rows[path]
                for call in self._capture.op_calls.get(row, [])
            ]
        return self._events[path]

    def _memory(self) -> dict[Path, list[float]]:
        """The net bytes that each module's forward took: self and total, on the CPU and GPU."""
        memory: dict[Path, list[float]] = {}
        below: dict[Path, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for path, _, _ in reversed(self.traces):
            calls = [c for row in self._rows[path] for c in self._capture.op_calls.get(row, [])]
            cpu, cuda = inner = below[path]
            if calls:
                cpu = sum(op.self_cpu_bytes for call in calls for op in call)
                cuda = sum(op.self_cuda_bytes for call in calls for op in call)
            memory[path] = [cpu - inner[0], cpu, cuda - inner[1], cuda]
            below[path[:-1]] = [below[path[:-1]][0] + cpu, below[path[:-1]][1] + cuda]
        return memory


def _check(model: object, use_cuda: bool) -> None:
    if not isinstance(model, nn.Module):
        raise ProfileError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if use_cuda and not CUDA.is_available():
        raise ProfileError("use_cuda=True needs a GPU, and torch finds no CUDA device here.")


def _walk(module: nn.Module, path: Path, above: tuple[nn.Module, ...] = ()) -> Iterator[Trace]:
    above = (*above, module)
    children = [(name, child) for name, child in module.named_children() if child not in above]
    yield Trace(path, not children, module)
    for name, child in children:
        yield from _walk(child, (*path, name), above)


def _rows_of(traces: Sequence[Trace], capture: Capture) -> dict[Path, list[str]]:
    """Each trace's rows in nbprof's table, which files a call under its caller, not its owner.

    A row goes to the trace of the same path or else to the module's first trace.
    """
    own = {".".join(trace.path): trace for trace in traces}
    rows: dict[Path, list[str]] = {trace.path: [] for trace in traces}
    seen: set[int] = set()
    for path, _, module in traces:
        if id(module) not in seen:
            seen.add(id(module))
            for row in capture.paths_of(module):
                rows[own[row].path if row in own and own[row].module is module else path].append(
                    row
                )
    return rows


def _forward_times(
    traces: Sequence[Trace], rows: dict[Path, list[str]], df: pd.DataFrame
) -> dict[Path, list[float]]:
    """Self and total CPU time, the same for CUDA, in microseconds, and calls, in tree order."""
    totals = df.set_index("path")[["cpu_fwd_ms", "cuda_fwd_ms"]] * 1e3
    inner = totals.groupby(df["parent"].to_numpy()).sum().reindex(totals.index, fill_value=0)
    own = dict(zip(totals.index, (totals - inner).clip(lower=0).to_numpy(), strict=True))
    calls = dict(zip(df["path"], df["calls"], strict=True))

    # A row that belongs to no trace, such as a module made on the fly, is its caller's own time.
    owner = {row: path for path, its_rows in rows.items() for row in its_rows}
    times = {trace.path: [0.0] * 5 for trace in traces}
    for row, parent in zip(df["path"], df["parent"], strict=True):
        if row in owner:
            times[owner[row]][4] += float(calls[row])
        elif parent in owner:
            owner[row] = owner[parent]
        else:
            continue
        cpu, cuda = map(float, own[row])
        times[owner[row]][0] += cpu
        times[owner[row]][2] += cuda
        for depth in range(len(owner[row])):
            times[owner[row][: depth + 1]][1] += cpu
            times[owner[row][: depth + 1]][3] += cuda
    return times


def _by_operator(calls: list[Events]) -> dict[str, _Figures]:
    return {
        mean.key: _Figures(
            mean.self_cpu_time_total,
            mean.cpu_time_total,
            mean.self_device_time_total,
            mean.device_time_total,
            mean.self_cpu_memory_usage,
            mean.cpu_memory_usage,
            mean.self_device_memory_usage,
            mean.device_memory_usage,
            mean.count,
        )
        for mean in Events([event for call in calls for event in call]).key_averages()
    }
