"""Waits for the GPUs at the edges of each recording, and says what was not seen of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

from nbprof.attribution.intervals import IntervalSet
from nbprof.attribution.recording import Recording
from nbprof.attribution.table import Table
from nbprof.attribution.totals import Totals
from nbprof.capture import clock, devices
from nbprof.capture.backend import accelerators, torch_state
from nbprof.capture.backend.accelerators.traced import Traced
from nbprof.capture.call_log import CallLog, drain_waits
from nbprof.capture.events.source import EventSource
from nbprof.capture.gpu.audit import Audit
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.model.summary import UNTIMED, Summary

#: How long the first pause waits for the GPUs. Each wait that runs out doubles it.
PAUSE_PATIENCE_S = 1.0
#: The limit, in a distributed job, of a wait that cannot be put off. Elsewhere it has none.
JOB_PATIENCE_S = 10.0


class GpuSource(Source):
    name = "audit"

    def __init__(self, log: CallLog, totals: Totals, options: Options, events: EventSource) -> None:
        self._log, self._totals, self._options, self._events = log, totals, options, events
        self.audit = Audit()
        self._synchroniser = accelerators.Synchroniser()
        self._patience_s = PAUSE_PATIENCE_S
        # The start and end of each of nbprof's own waits.
        self._waits: list[float] = []
        self._place = devices.place_in_job()

    def can_wait(self) -> bool:
        """Whether waiting would do no harm here. It would ruin a graph that is being captured."""
        return not accelerators.capturing_graph()

    @property
    def is_stuck(self) -> bool:
        """Whether the work that the last wait gave up on is still running."""
        return self._synchroniser.is_stuck

    def wait(self, *, can_put_off: bool) -> float:
        """Let the GPUs finish, and return when the wait ended. Its time is the root row's."""
        start, seq = clock.now(), torch_state.next_seq()
        if not accelerators.in_use():
            return start
        self._synchroniser.wait(self._patience_s if can_put_off else self._edge_patience())
        self._patience_s *= 2 if can_put_off and self.is_stuck else 1
        self._log.main.append((self._totals.tree.root, start, seq, None))
        self._waits += (start, clock.now())
        return self._waits[-1]

    def _edge_patience(self) -> float | None:
        return JOB_PATIENCE_S if devices.place_in_job() else None

    def start(self, undo: ExitStack) -> None:
        self._synchroniser.wait(self._edge_patience())
        with self._log.faults.contain(self.name):
            self.audit.start()

    def stop(self) -> None:
        self.audit.stop()

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._place = self._place or devices.place_in_job()
        waits = recording.own_syncs = drain_waits(self._waits, flush.clock)
        is_own = IntervalSet(waits["start"], waits["end"]).holds(recording.syncs["start"])
        recording.syncs = recording.syncs[~is_own]

    def _device_type(self) -> str | None:
        """The kind of device that the models' tensors are on, or else the one that worked."""
        tree, counts = self._totals.tree, self._totals.counts
        found = {param.device_type for row in tree.rows for param in row.params}
        if counts["kernels"] or counts["lost"] or self._totals.memory["cuda"].events:
            found.add(next((x.accelerator.type for x in accelerators.in_use()), "cuda"))
        return min(found - {"cpu", "meta"}, default=None)

    def missing(self) -> dict[str, str]:
        if self._log.devices.accelerator:
            return {}  # Another source measures it.
        both = "cuda", "cuda_memory"
        if (device_type := self._device_type()) is None:
            return dict.fromkeys(both, "No CUDA GPU was used, so the CUDA columns are missing.")
        kind, missing = accelerators.of_type(device_type), {}
        if not isinstance(kind, Traced):
            return dict.fromkeys(
                both,
                f"No module ran on {kind.name} on the profile's own thread, so its time and memory "
                "are missing.",
            )
        if not self._totals.counts["kernels"]:
            missing["cuda"] = (
                f"The GPU was in use but no kernel was reported, so {kind.name} times are missing. "
                f"Another profiler may be attached, or torch may be unable to load {kind.tracer}."
            )
        elif self._events.overflowed:
            missing["cuda"] = (
                f"The GPU tracer's buffers filled up and it stopped early, so {kind.name} times "
                "are missing. Profile a shorter stretch."
            )
        elif self._events.cut_short:
            missing["cuda"] = f"{self._events.cut_short}, so {kind.name} times are missing."
        blocks = self._totals.memory["cuda"].events
        explained = blocks or self._events.cut_short or self.audit.nothing_allocated
        if self._options.memory and not explained:
            missing["cuda_memory"] = (
                f"The GPU's allocator reported no blocks, so {kind.name} memory is missing. "
                f"{kind.why_no_blocks}"
            )
        return missing

    def describe(self, summary: Summary) -> None:
        if not self._log.devices.accelerator and (device_type := self._device_type()):
            summary.accelerator = device_type
            if not isinstance(accelerators.of_type(device_type), Traced):
                summary.device_timing = UNTIMED

    def summarise(self, table: Table) -> None:
        table.summary.rank, table.summary.world_size = self._place or (None, None)
        self._totals.memory["cuda"].start_bytes = self.audit.start_bytes()

    def notes(self, table: Table) -> Iterator[str]:
        if self._options.steps is None and not self._log.devices.accelerator:
            yield from self.audit.notes(self._totals, table.summary)
