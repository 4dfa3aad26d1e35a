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
from nbprof.capture.call_log import CallLog, drain_waits
from nbprof.capture.events.source import EventSource
from nbprof.capture.gpu.audit import Audit
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source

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

    def _device_types(self) -> set[str]:
        return {param.device_type for row in self._totals.tree.rows for param in row.params}

    def missing(self) -> dict[str, str]:
        missing, counts = {}, self._totals.counts
        blocks = self._totals.memory["cuda"].events
        if not ("cuda" in self._device_types() or blocks or counts["kernels"] or counts["lost"]):
            missing["cuda"] = missing["cuda_memory"] = (
                "No CUDA GPU was used, so the CUDA columns are missing."
            )
        elif not counts["kernels"]:
            missing["cuda"] = (
                "The GPU was in use but no kernel was reported, so CUDA times are missing. Another "
                "profiler may be attached, or torch may be unable to load CUPTI."
            )
        elif self._events.overflowed:
            missing["cuda"] = (
                "The GPU tracer's buffers filled up and it stopped early, so CUDA times are "
                "missing. Profile a shorter stretch."
            )
        elif self._events.cut_short:
            missing["cuda"] = f"{self._events.cut_short}, so CUDA times are missing."
        explained = blocks or self._events.cut_short or self.audit.nothing_allocated
        if self._options.memory and not explained:
            missing.setdefault(
                "cuda_memory",
                "The GPU's allocator reported no blocks, so CUDA memory is missing. Only torch's "
                "native allocator reports them: not cudaMallocAsync, nor one that was plugged in.",
            )
        return missing

    def summarise(self, table: Table) -> None:
        table.summary.rank, table.summary.world_size = self._place or (None, None)
        self._totals.memory["cuda"].start_bytes = self.audit.start_bytes()

    def notes(self, table: Table) -> Iterator[str]:
        for device in sorted(self._device_types() - {"cpu", "cuda", "meta"}):
            yield (
                f"Device time and memory are not measured on {device.upper()}. The CPU times show "
                "how long the host took to queue the work or wait for it."
            )
        if self._options.steps is None:
            yield from self.audit.notes(self._totals, table.summary)
