"""Two profiles side by side, row by row."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import pandas as pd

from nbprof.analysis.by_type import compared_by_type
from nbprof.analysis.op_changes import op_changes
from nbprof.comparison.gate import regressions
from nbprof.comparison.table import compare_data
from nbprof.errors import ProfileError
from nbprof.formats.redaction import redacted_frame
from nbprof.formats.redaction.text import blank_note
from nbprof.loading import load
from nbprof.model.data import ComparisonData, StrPath
from nbprof.model.notes import Note, kind_of
from nbprof.pickled.migration import comparison_table
from nbprof.result import Profile, Views, in_order_of, is_shareable_edit


class Comparison(ComparisonData, Views):
    """What changed between two profiles. `nbprof.compare` makes one.

    Args:
        before: The profile of the old code.
        after: The profile of the new code.
    """

    before: Profile
    after: Profile

    def __init__(self, before: Profile, after: Profile) -> None:
        for role, side in (("before", before), ("after", after)):
            if not isinstance(side, Profile):
                raise ProfileError(f"`{role}` must be a Profile, not a {type(side).__name__}.")
        data = compare_data(before._data(), after._data())
        super().__init__(before, after, data.df.copy(), data.notes)
        self._table = data.df

    def __getstate__(self) -> dict[str, Any]:
        """Both profiles, the table and notes as plain data, and what the user changed or set."""
        from nbprof.formats.store import table_to_bytes

        state = vars(self).copy()
        table, notes = state.pop("_table"), map(blank_note, state.pop("notes"))
        if not is_shareable_edit(table, self.df):
            del state["df"]
        texts = [(str(note), kind_of(note)) for note in notes]
        return state | {"nbprof": {"table": table_to_bytes(redacted_frame(table)), "notes": texts}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from nbprof.formats.store import table_from_bytes

        vars(self).update(state)
        if stored := vars(self).pop("nbprof", None):
            self._table = table_from_bytes(stored["table"])
            self.notes = [Note(text, kind) for text, kind in stored["notes"]]
            vars(self).setdefault("df", self._table.copy())
        else:
            self._table = comparison_table(state)

    def _data(self) -> ComparisonData:
        table = in_order_of(self._table, self.df)
        return ComparisonData(self.before._data(), self.after._data(), table, self.notes)

    @property
    def ops(self) -> pd.DataFrame:
        """Operators (with `ops=True`) and GPU kernels by row, the largest change first."""
        return op_changes(self._data())

    @property
    def max_error(self) -> float | None:
        """How far the sides' outputs differ, as a share of the largest value.

        It is `None` unless they ran in turn, with a warm-up, and their outputs could be paired.
        """
        return self.after.summary.output_error_to(self.before.summary)

    def by_type(self) -> pd.DataFrame:
        """Totals for each module class, the largest change first."""
        return compared_by_type(self._data().df)

    def check(
        self,
        *,
        time: float | None = None,
        peak: float | None = None,
        total: float | None = None,
        flops: float | None = None,
        calls: float | None = None,
        error: float | None = None,
    ) -> None:
        """Raise AssertionError, with the rows to blame, if a figure rose by more than its limit.

        Limits are shares, so 0.10 allows 10% more. One that is left out is not checked. A partial
        side does not pass, nor one that ran no module, nor a limit on a figure that was not
        measured.

        Args:
            time: The limit on the time of the whole run, and of each top-level model.
            peak: The limit on their peak memory.
            total: The limit on the total memory, which includes weights and optimizer state.
            flops: The limit on their FLOPs. It needs `ops=True`.
            calls: The limit on the calls of any row, and of all rows together.
            error: The most that `max_error` may be.
        """
        __tracebackhide__ = True
        limits = {"time": time, "peak": peak, "total": total, "flops": flops, "calls": calls}
        if found := regressions(self._data(), limits | {"error": error}):
            raise AssertionError("\n".join(found))


def compare(
    before: Profile | StrPath | Callable[[], object],
    after: Profile | StrPath | Callable[[], object],
    *,
    warmup: int = 2,
    repeat: int = 20,
    memory: bool = True,
    ops: bool = False,
    lines: bool = False,
    steps: slice | int | None = None,
    progress: bool = True,
) -> Comparison:
    """Compare two functions, two profiles, or files that `nbprof.load` opens.

    Functions are called in turn, so that the machine's drift hits both, and the keyword arguments
    apply only to them. Rows are paired by what they are, whatever the model's variable is called
    and whether or not it is wrapped.

    An error or an interrupt in a function is raised as usual. The comparison of the rounds that had
    finished is then in the exception's attribute `nbprof_result`.

    Args:
        before: The old code as a function without arguments, or its profile, or a path.
        after: The same for the new code. If one side is a function, both must be.
        warmup: How many rounds to run first, and discard.
        repeat: How many rounds count.
        memory: Record memory too.
        ops: Also record operators and FLOPs.
        lines: Also split each row's own cost by line of code.
        steps: Record only these steps of each call in full.
        progress: Show which round is in progress, in the notebook or on stderr.
    """
    if callable(before) and callable(after):
        from nbprof.capture.measure import measure_in_turn

        options = {"memory": memory, "ops": ops, "lines": lines, "steps": steps}
        functions = {"before": before, "after": after}
        return measure_in_turn(functions, Comparison, (), warmup, repeat, progress, **options)
    if callable(before) or callable(after):
        raise ProfileError(
            "compare takes two functions, which it runs in turn, or two profiles, but not one of "
            "each. nbprof.measure() makes a profile of a function."
        )
    if steps is not None:
        raise ProfileError(
            "steps= applies only to functions. To compare some steps of two profiles, give "
            "the select(steps=...) of each."
        )
    return Comparison(_as_profile(before, "before"), _as_profile(after, "after"))


def _as_profile(given: object, role: str) -> Profile:
    if isinstance(given, Profile):
        return given
    if isinstance(given, str | os.PathLike):
        return load(given)
    raise ProfileError(
        f"`{role}` must be a Profile or a path, not a {type(given).__name__}. "
        "To run code, give two functions such as `lambda: model(x)`."
    )
