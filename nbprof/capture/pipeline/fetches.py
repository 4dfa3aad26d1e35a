"""Hooks on fetching and pinning a batch. The cell's process and its workers have the same ones."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbprof.capture.backend import fetching
from nbprof.capture.backend.hooks.replace import replace
from nbprof.capture.backend.torch_state import hidden_from_dynamo, skipped_by_dynamo
from nbprof.capture.guard import came_from_signal
from nbprof.capture.pipeline.timer import COLLATE, DATASET, PIN, Timer, call_as, running
from nbprof.capture.pipeline.transforms import Transforms, timed_call
from nbprof.capture.tracebacks import drop_own_frames
from nbprof.capture.weak_map import WeakMap


def wrap(undo: ExitStack, place: fetching.Place, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, call `wrapper` in place of a function, which is its first argument."""
    original = getattr(*place)

    @functools.wraps(original)
    @skipped_by_dynamo
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return wrapper(original, *args, **kwargs)
        except Exception as error:
            drop_own_frames(error)  # A worker sends the traceback as text.
            raise

    replace(undo, *place, wrapped)


class FetchHooks:
    """Time the stages on any thread that has a running timer, until `undo` closes."""

    def __init__(self, undo: ExitStack, on_fault: Callable[[Exception], object]) -> None:
        self._on_fault = on_fault
        self._by_fetcher: WeakMap[Any, Transforms] = WeakMap()
        self._classes: dict[int, type] = {}
        self._undo_classes = undo.enter_context(ExitStack())
        undo.callback(self._by_fetcher.clear)
        for place in fetching.FETCH:
            wrap(undo, place, self._fetch)
        wrap(undo, fetching.BEGIN_DATASET, self._begin)
        wrap(undo, fetching.PIN, _pin)

    @hidden_from_dynamo
    def _transforms(self, timer: Timer, fetcher: Any, dataset: Any, collate_fn: Any) -> Transforms:
        """Each epoch has a fetcher of its own, so transforms that were changed are found anew."""
        if (found := self._by_fetcher.get(fetcher)) is not None:
            return found
        found = self._by_fetcher.put(fetcher, Transforms(timer.now))
        try:
            found.search(dataset, collate_fn)
            for cls in found.classes:
                if id(cls) not in self._classes:
                    self._classes[id(cls)] = cls
                    replace(self._undo_classes, cls, "__call__", timed_call(vars(cls)["__call__"]))
        except Exception as error:
            if came_from_signal(error):
                raise
            self._on_fault(error)
        return found

    @skipped_by_dynamo
    def _begin(self, begin: Callable[..., None], fetcher: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if (timer := running.timer) is None or timer.stage is not None or kwargs:
            return begin(fetcher, *args, **kwargs)
        dataset, _, collate_fn, *_ = args
        _as_dataset(
            timer, self._transforms(timer, fetcher, dataset, collate_fn), begin, fetcher, *args
        )
        return None

    @skipped_by_dynamo
    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indexes: Any) -> Any:
        __tracebackhide__ = True
        # A loader inside a dataset is part of that dataset's code.
        if (timer := running.timer) is None or timer.stage is not None:
            return fetch(fetcher, indexes)
        collate_fn = fetcher.collate_fn
        transforms = self._transforms(timer, fetcher, fetcher.dataset, collate_fn)

        @skipped_by_dynamo
        def timed_collate(samples: Any) -> Any:
            __tracebackhide__ = True
            listed = samples if type(samples) is list else indexes
            is_batch = fetcher.auto_collation and type(listed) in (list, tuple)
            timer.report.calls[DATASET] += len(listed) if is_batch else 1
            return call_as(COLLATE, collate_fn, (samples,), {})

        fetcher.collate_fn = timed_collate
        try:
            return _as_dataset(timer, transforms, fetch, fetcher, indexes)
        finally:
            fetcher.collate_fn = collate_fn


@skipped_by_dynamo
def _as_dataset(timer: Timer, transforms: Transforms, run: Callable[..., Any], *args: Any) -> Any:
    __tracebackhide__ = True
    core_s = time.thread_time()
    try:
        timer.objects = transforms.objects
        transforms.put_in()
        timer.switch(DATASET)
        return run(*args)
    finally:
        transforms.take_out()
        timer.switch(None)
        timer.report.core_s += time.thread_time() - core_s


@skipped_by_dynamo
def _pin(pin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch calls it again for each member of the batch."""
    __tracebackhide__ = True
    timer, received, running.received = running.timer, running.received, None
    if timer is None and received is not None:  # This is the thread that pins for the workers.
        timer = Timer(time.perf_counter)
        timer.report = received
    if timer is None or timer.stage is not None:
        return pin(*args, **kwargs)
    timer.switch(PIN, 1)
    try:
        return pin(*args, **kwargs)
    finally:
        timer.switch(None)
