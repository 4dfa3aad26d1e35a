"""The hook that sees a gradient scaler leave an update out."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling

from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo

if TYPE_CHECKING:
    from nbprof.capture.call_log import CallLog


def watch(undo: ExitStack, log: CallLog) -> None:
    step, steps = GradScaler.step, log.steps
    skipped = hidden_from_dynamo(log.update_skipped)

    @functools.wraps(step)
    @skipped_by_dynamo
    def profiled_step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or not self._enabled:
            return step(self, optimizer, *args, **kwargs)
        # A fused optimizer is always called, and its kernel leaves the update out.
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        steps.may_skip_unseen, updates = is_fused, steps.updates
        try:
            result = step(self, optimizer, *args, **kwargs)
        finally:
            steps.may_skip_unseen = False
        if steps.updates == updates and not is_fused:
            skipped(optimizer)
        return result

    replace(undo, GradScaler, "step", profiled_step)
