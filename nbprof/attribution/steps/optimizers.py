"""Which optimizers' steps make one iteration."""

from __future__ import annotations

from typing import NamedTuple

from nbprof.attribution.rows import Row


class Update(NamedTuple):
    """What the end of an optimizer's step means."""

    #: The last step was no iteration after all, and is joined to the one before it.
    joins_last: bool
    begins_step: bool


class Optimizers:
    """An iteration lasts until its loader is read again, or its optimizers start over.

    They start over when one steps again, or when one steps that has come before another of them.
    """

    def __init__(self) -> None:
        self._known: set[Row] = set()
        # Each pair that has stepped in this order within an iteration.
        self._pairs: set[tuple[Row, Row]] = set()
        # Those that have stepped in this iteration, and the loaders that it has read.
        self._done: set[Row] = set()
        self._loaders: set[Row] = set()
        # After an optimizer's first step: what was done before it. Only the next optimizer tells
        # whether it joined that iteration, or began the next.
        self._doubt: set[Row] | None = None
        self._is_past_first = False

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt is not None

    @property
    def all_stepped(self) -> bool:
        return bool(self._known) and self._done == self._known

    def stepped(self, row: Row, loaders: set[Row], follows_work: bool) -> Update:
        """An optimizer has stepped. Since the last one did, these `loaders` gave a batch.

        It `follows_work` if a model has run since then too.
        """
        # Two optimizers that follow the same backward pass are in one iteration.
        shares_work = row in (self._doubt or ()) and not follows_work
        joins_last = row not in self._done and not shares_work and self.settle()
        done = self._done
        begins_step = (
            row in done
            or not loaders.isdisjoint(self._loaders)
            or any((row, other) in self._pairs for other in done)
        )
        is_new = row not in self._known
        self._known.add(row)
        may_begin = is_new and follows_work and self._is_past_first and not begins_step
        self._doubt = done if may_begin else None
        self._is_past_first |= begins_step
        if begins_step or self._doubt:
            self._loaders = set() if begins_step else self._loaders
            self._done, begins_step = set(), True
        self._pairs.update((other, row) for other in self._done)
        self._done.add(row)
        self._loaders |= loaders
        return Update(joins_last, begins_step)

    def settle(self) -> bool:
        """Have an optimizer that is in doubt join the iteration before it, if there is one."""
        doubt, self._doubt = self._doubt, None
        if doubt is not None:
            self._pairs.update((other, row) for other in doubt for row in self._done)
            self._done |= doubt
        return doubt is not None
