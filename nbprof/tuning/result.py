"""`Tuning`: what the trials found, and the way to apply it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from typing import Any

import pandas as pd

from nbprof.comparison import Comparison
from nbprof.errors import ProfileError
from nbprof.formats.redaction import is_verbatim
from nbprof.model.data import StrPath
from nbprof.status_line import in_kernel
from nbprof.tuning import views
from nbprof.tuning.row import Row

GOALS = ("time", "memory")
#: The defaults for how long the trials may take, and for how far a change's results may differ.
SECONDS, TOLERANCE = 120, 0.01


class Tuning:
    """What `nbprof.tune` and `%%modprof --tune` found. It keeps the models, for `apply`.

    What can leave the process has no exception's message, unless `verbatim=True`.
    """

    def __init__(
        self,
        goal: str,
        rows: list[Row],
        original: Row,
        best: Row | None,
        code: str,
        comparison: Comparison | None,
        notes: list[str],
        applier: Callable[[ExitStack], Callable[[], Any]] | None,
    ) -> None:
        self._report = views.Report(goal, views.ranked(rows, goal), original, best, code, notes)
        #: A row for each change, the best first.
        self.df = _frame(self._report.rows)
        #: That of the best combination, measured as a whole. It is 1 if nothing helped.
        self.speedup = best.speedup if best else 1.0
        #: The 95% interval of `speedup`.
        self.interval = (best.speedup_low, best.speedup_high) if best else (1.0, 1.0)
        #: The total memory with that combination.
        self.total_bytes = (best or original).total_bytes
        #: How far that combination's results are from the original's.
        self.max_error = best.max_error if best else 0.0
        #: Python that makes those changes, to be run once before the tuned code.
        self.code = code
        #: The modules before and after. It is `None` if nothing helped, or after an interrupt.
        self.comparison = comparison
        self.notes = notes
        self._applier = applier
        self._applied: tuple[Callable[[], Any], ExitStack] | None = None

    def apply(self) -> Callable[[], Any]:
        """Make the changes in `code`, and return the function to call in place of the tuned one."""
        if self._applier is None:
            raise ProfileError("A stored result has no models to change. Paste its code.")
        if self._applied is None:
            with ExitStack() as undo:
                self._applied = self._applier(undo), undo.pop_all()
        return self._applied[0]

    def undo(self) -> None:
        """Take back what `apply` did. What the models have learnt since then stays."""
        applied, self._applied = self._applied, None
        if applied:
            applied[1].close()

    def _shown(self, verbatim: bool) -> views.Report:
        if is_verbatim(verbatim):
            return self._report
        return replace(self._report, rows=[replace(row, message="") for row in self._report.rows])

    def to_text(self, *, verbatim: bool = False) -> str:
        """The verdict, the ranked changes and the code.

        Args:
            verbatim: Keep the messages of the exceptions that made changes fail.
        """
        return views.as_text(self._shown(verbatim))

    def to_markdown(self, *, verbatim: bool = False) -> str:
        """The verdict, the ranked changes and the code, for a pull request.

        Args:
            verbatim: Keep the messages of the exceptions that made changes fail.
        """
        return views.as_markdown(self._shown(verbatim))

    def to_csv(self, path: StrPath | None = None, *, verbatim: bool = False) -> str | None:
        """Write the rows as raw numbers.

        Args:
            path: The file to write. With no path, the text is returned.
            verbatim: Keep the messages of the exceptions that made changes fail.
        """
        from nbprof.formats.csv.write import write_csv

        return write_csv(_frame(self._shown(verbatim).rows), path)

    def show(self, *, verbatim: bool = False) -> None:
        """Display the ranked chart in a notebook, or print the text elsewhere.

        Args:
            verbatim: Keep the messages of the exceptions that made changes fail.
        """
        if not in_kernel():
            print(self)
            return
        from IPython.display import display

        report = self._shown(verbatim)
        display({"text/plain": views.as_text(report), "text/html": views.as_html(report)}, raw=True)

    def _ipython_display_(self) -> None:
        self.show()

    def _repr_html_(self) -> str:
        """What marimo shows."""
        return views.as_html(self._shown(verbatim=False))

    def __repr__(self) -> str:
        return self.to_text(verbatim=True)

    def __getstate__(self) -> dict[str, Any]:
        report = self._shown(verbatim=False)
        stored = {"_report": report, "df": _frame(report.rows), "_applier": None, "_applied": None}
        return vars(self) | stored


def _frame(rows: list[Row]) -> pd.DataFrame:
    columns = [field.name for field in fields(Row) if field.name != "message"]
    columns.insert(columns.index("compile_ms") + 1, "runs_to_repay")
    records = [
        asdict(row) | {"reason": views.reason(row), "runs_to_repay": row.runs_to_repay}
        for row in rows
    ]
    return pd.DataFrame(records, columns=columns)
