"""Which sources a capture has. A new channel is listed here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from nbprof.attribution.recording import Recording
from nbprof.attribution.totals import Totals
from nbprof.capture.backend.native import library as native
from nbprof.capture.call_source import CallSource
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.clock import CellClock
from nbprof.capture.compiled.log import CompiledLog
from nbprof.capture.compiled.source import CompiledSource
from nbprof.capture.dry.meta_source import MetaSource
from nbprof.capture.events.kineto import KinetoSource
from nbprof.capture.events.native import NativeSource
from nbprof.capture.events.source import EventSource
from nbprof.capture.gpu.sampled import SampledSource
from nbprof.capture.gpu.source import GpuSource
from nbprof.capture.gpu.xla import XlaSource
from nbprof.capture.lines.source import LineSource
from nbprof.capture.options import Options
from nbprof.capture.page_faults import PageFaultSource
from nbprof.capture.pipeline.source import PipelineSource
from nbprof.capture.preemption import PreemptionSource
from nbprof.capture.process.source import ProcessSource
from nbprof.capture.source import Source
from nbprof.capture.steps.source import StepSource

T = TypeVar("T")


class Channels:
    """`flush_now` has the recorder pause at once, and `unflushed` gives its calls so far."""

    def __init__(
        self,
        log: CompiledLog,
        totals: Totals,
        options: Options,
        flush_now: Callable[[], None],
        unflushed: Callable[[], tuple[Recording, CellClock]],
    ) -> None:
        self._faults = totals.faults
        #: The source code that the profile carries.
        self.code = CarriedCode()
        calls = CallSource(log, totals, self.code)
        if options.dry:  # It has blocks and operators of its own.
            options = replace(options, memory=False, ops=False)
        self.events: EventSource = (
            NativeSource(log, totals, options, flush_now, library)
            if (library := native.load())
            else KinetoSource(log, totals, options, flush_now)
        )
        self.gpus = GpuSource(log, totals, options, self.events)
        self.process = ProcessSource(log, totals, unflushed)
        self.lines = LineSource(log, totals, self.code) if options.lines else None
        measured: list[Source] = [self.events, self.gpus, SampledSource(log, options)]
        if options.dry:
            from nbprof.capture.dry.source import DrySource

            measured = [DrySource(log, options.dry, self.events, self.code)]
        #: They fill a recording in this order, and resume in the opposite one. So the first lie
        #: closest round the user's code, and each can read what those before it have filled in.
        self.sources: list[Source] = [
            PageFaultSource(),
            PreemptionSource(log.main, totals),
            self.process,
            StepSource(log, totals, options),
            PipelineSource(log, totals),
            calls,
            *([self.lines] if self.lines else []),
            *measured,
            MetaSource(log, options),
            CompiledSource(log, totals, calls, self.code),
            XlaSource(log),
        ]

    def each(self, action: Callable[[Source], T], fault: str | None = None) -> list[T]:
        """Do this with every source, and return the results of those that had no fault.

        A fault is recorded under the name `fault`, or else under the source's own.
        """
        results = []
        for source in self.sources:
            with self._faults.contain(fault or source.name):
                results.append(action(source))
        return results
