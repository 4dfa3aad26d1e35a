"""A dry run, as the `Source` of blocks and operators."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from nbprof.analysis.forecast.cards import ANY_CARD
from nbprof.attribution.recording import OP, Names, Recording, from_columns
from nbprof.attribution.table import Table
from nbprof.capture.backend import storage
from nbprof.capture.backend.dry import run
from nbprof.capture.backend.dry.machine import Machine
from nbprof.capture.call_log import CallLog
from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.dry import figures
from nbprof.capture.dry.assumptions import Assumptions
from nbprof.capture.dry.checkpoints import Checkpoints
from nbprof.capture.dry.snapshot import Snapshot
from nbprof.capture.events.source import EventSource
from nbprof.capture.options import Dry
from nbprof.capture.python_stack import is_users, outward
from nbprof.capture.source import Flush, Source
from nbprof.model.notes import Note
from nbprof.model.summary import Summary
from nbprof.model.table import Columns

_NO_TIMES = "This is a dry run, which computes nothing, so times are missing."


class DrySource(Source):
    """`nodes` records only the backward nodes, and is driven from here."""

    def __init__(self, log: CallLog, dry: Dry, nodes: EventSource, code: CarriedCode) -> None:
        self._log, self._dry, self._nodes = log, dry, nodes
        self._assumptions = Assumptions(code)
        self._machine = Machine("cuda" if dry.card else "cpu", self._assumptions.add)
        self._snapshot: Snapshot | None = None

    def start(self, undo: ExitStack) -> None:
        machine, namespace = self._machine, self._dry.namespace
        frames = [frame for frame in outward(sys._getframe()) if is_users(frame)]
        self._snapshot = Snapshot(namespace, frames if namespace is None else [])
        undo.push(lambda failed, *_: self.release() if failed else None)
        held: list[Tensor] = self._snapshot.model_tensors
        machine.residents = {id(tensor) for tensor in held if run.belongs_with_model(tensor)}
        storage.imagined = machine.locate
        self._nodes.start(undo)
        checkpoints = Checkpoints(lambda: self._assumptions.add("save"))
        run.install(undo, machine, self._dry.card or ANY_CARD, checkpoints.patch)

    def resume(self, in_full: bool) -> None:
        self._nodes.resume(in_full)

    def stop(self) -> None:
        self._nodes.stop()

    def fill(self, recording: Recording, flush: Flush) -> None:
        self._nodes.fill(recording, flush)
        ledger, threads = self._machine.ledger, self._log.threads
        recording.memory = figures.blocks(ledger, threads, recording, flush)
        if not (operations := figures.drained(ledger.operations)):
            return
        names = Names({name: number for number, name in enumerate(recording.names)})
        thread, start, end, name, work = zip(*operations, strict=True)
        recording.ops = from_columns(
            OP,
            thread=threads.numbers(np.array(thread)),
            start=figures.times(start, recording, flush),
            end=figures.times(end, recording, flush),
            name=[names[text] for text in name],
            flops=[each.flops for each in work],
            bytes=[each.size for each in work],
            type=[names[each.dtype] for each in work],
            device=[names[each.device] for each in work],
        )
        recording.names = list(names)

    def leave_child(self) -> None:
        self._nodes.leave_child()
        storage.imagined = None

    def missing(self) -> dict[str, str]:
        missing = dict.fromkeys(("cpu", "cuda"), _NO_TIMES)
        if not self._machine.ledger.has_gpu:
            missing["cuda_memory"] = "Nothing was on a GPU, so the CUDA columns are missing."
        return missing

    def describe(self, summary: Summary) -> None:
        figures.mark(summary)
        if card := self._dry.card:
            summary.card, summary.card_bytes = card.name, card.memory_bytes

    def summarise(self, table: Table) -> None:
        self._nodes.summarise(table)
        figures.mark(table.summary)

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        return figures.without_times(finished)

    def notes(self, table: Table) -> Iterator[str]:
        yield from self._assumptions.notes()
        rows, has_gpu = (
            [row for row in self._log.tree.rows if table.ran[row.index]],
            self._machine.ledger.has_gpu,
        )
        if self._dry.card and not has_gpu:
            text = "Nothing was put on a GPU, so the total on the host is held to the card."
            yield Note(text, "dry")
        if any(row.type in ("LSTM", "GRU", "RNN") for row in rows):
            text = "What oneDNN or cuDNN keeps for a recurrent layer is not known, and may be more."
            yield Note(text, "dry")

    def release(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            storage.imagined = None
            with ExitStack() as steps:
                steps.callback(snapshot.restore)
                self._machine.close()
