"""The mark on a comparison's layer whose settings changed."""

from __future__ import annotations

from nbprof.ui.feature import Feature, Mark
from nbprof.ui.view_model import ViewModel

#: A longer difference would crowd out the row's name.
_LONGEST_MARK = 20


def _marks(model: ViewModel) -> dict[str, list[Mark]]:
    marks = {}
    for path, settings in model.reconfigured.items():
        text = settings.difference()
        text = text if len(text) <= _LONGEST_MARK else "settings changed"
        before, after = (side or "the defaults" for side in settings)
        help = f"Its settings changed from {before} to {after}."
        marks[path] = [Mark(text, help if before != after else f"A text changed in {after}.")]
    return marks


FEATURE = Feature("settings", marks=_marks)
