"""Gives a model on the meta device the accounting of a dry run, in an ordinary profile."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nbprof.attribution.recording import Recording, join
from nbprof.attribution.table import Table
from nbprof.capture.backend import storage, torch_state
from nbprof.capture.call_log import CallLog
from nbprof.capture.options import Options
from nbprof.capture.source import Flush, Source
from nbprof.model.table import Columns

if TYPE_CHECKING:
    from torch import nn

    from nbprof.capture.backend.dry.meta import MetaBlocks

_NO_TIMES = "The model is on the meta device, which computes nothing, so times are missing."


class MetaSource(Source):
    """It does nothing, and imports nothing, unless the first model that runs is on that device."""

    def __init__(self, log: CallLog, options: Options) -> None:
        self._log, self._wanted = log, options.memory
        self._blocks: MetaBlocks | None = None
        #: Whether no real model has run beside it, whose times would be worth having.
        self._is_dry = False
        self._undo = ExitStack()

    def start(self, undo: ExitStack) -> None:
        undo.push(self._undo)
        if self._wanted:
            self._log.devices.on_module = self._see

    def _see(self, module: nn.Module) -> None:
        modules = (inner for _, inner in torch_state.named_modules(module))
        parameters = (p for inner in modules for p in torch_state.own_parameters(inner))
        if (first := next(parameters, None)) is None:
            return
        # accelerate keeps offloaded weights on the meta device between calls.
        if not first.is_meta or "_hf_hook" in vars(module):
            self._log.devices.on_module, self._is_dry = None, False
        elif self._blocks is None and not torch_state.in_backward():
            from nbprof.capture.backend.dry.meta import MetaBlocks

            self._blocks, self._is_dry = MetaBlocks(), True
            self._blocks.install(self._undo)
            storage.imagined = self._blocks.locate

    def fill(self, recording: Recording, flush: Flush) -> None:
        if self._blocks:
            from nbprof.capture.dry import figures

            found = figures.blocks(self._blocks.ledger, self._log.threads, recording, flush)
            recording.memory = join(recording.memory, found)

    def missing(self) -> dict[str, str]:
        return {"cpu": _NO_TIMES} if self._is_dry else {}

    def summarise(self, table: Table) -> None:
        if self._is_dry:
            from nbprof.capture.dry import figures

            figures.mark(table.summary)

    def frames(self, table: Table, finished: Mapping[str, Columns]) -> dict[str, Columns]:
        if not self._is_dry:
            return {}
        from nbprof.capture.dry import figures

        return figures.without_times(finished)

    def release(self) -> None:
        if self._blocks:
            storage.imagined = self._blocks = None
