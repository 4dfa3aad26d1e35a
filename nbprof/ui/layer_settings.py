"""The layers of a comparison whose settings changed, as their `extra_repr` tells."""

from __future__ import annotations

import re
from typing import NamedTuple

from nbprof.formats.redaction.text import blank_settings
from nbprof.model import schema
from nbprof.model.data import ComparisonData, ProfileData

#: An object's address differs between two copies of a model.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
#: One setting: text up to a comma that is outside brackets.
_SETTING = re.compile(r"(?:[(\[{][^()\[\]{}]*[)\]}]|[^,])+")


class Settings(NamedTuple):
    """A layer's settings on each side, redacted, since a note made of them can be saved."""

    before: str
    after: str

    def difference(self) -> str:
        """Only what differs, such as "p=0.1 → p=0.2", "groups=8" or "no groups=8"."""
        if self.before == self.after:
            return "other text"
        was, now = ([item.strip() for item in _SETTING.findall(text)] for text in self)
        gone = ", ".join(item for item in was if item not in now)
        come = ", ".join(item for item in now if item not in was)
        # A bare value, such as a count of channels, means something only in its place.
        if [item for item in was if "=" not in item] != [item for item in now if "=" not in item]:
            gone = ", ".join(item for item in was if "=" not in item or item not in now)
            come = ", ".join(item for item in now if "=" not in item or item not in was)
        if gone and come:
            return f"{gone} → {come}"
        return f"no {gone}" if gone else come or f"{self.before} → {self.after}"


def settings_of(profile: ProfileData) -> list[str] | None:
    """Each row's settings, or `None` if the profile has no record of them, as a CSV has none.

    They are redacted, so that a live profile's equal those in its own saved file.
    """
    texts = _verbatim_settings(profile)
    blanked = {text: blank_settings(text) for text in set(texts or ())}
    return texts and [blanked[text] for text in texts]


def _verbatim_settings(profile: ProfileData) -> list[str] | None:
    texts = [text if isinstance(text, str) else "" for text in profile.details["extra_repr"]]
    if not (any(texts) or (texts and profile.summary.source == "live")):
        return None
    return [_ADDRESS.sub("", text) for text in texts]


def changed_settings(change: ComparisonData) -> dict[str, Settings]:
    """By the comparison's paths, for the rows that kept their class."""
    olds, news = _by_row(change.before), _by_row(change.after)
    df, changed = change.df, {}
    earlier = df.get("path_before", df["path"])
    for path, path_before, kind in zip(df["path"], earlier, df["type"], strict=True):
        was, now = olds.get((path_before, kind)), news.get((path, kind))
        if was is None or now is None or was == now:
            continue
        shown = Settings(blank_settings(was), blank_settings(now))
        # Text that was redacted on one side cannot be told from the other side's.
        if shown.before != shown.after or (was not in shown and now not in shown):
            changed[path] = shown
    return changed


def _by_row(profile: ProfileData) -> dict[tuple[str, str], str]:
    """The settings by path and class."""
    df, texts = profile.df, _verbatim_settings(profile)
    if texts is None:
        return {}
    rows = zip(df["path"], df["type"], df["kind"], df["params"], texts, strict=True)
    # A module that was gone by the end of the run was not asked, so a layer with weights and no
    # settings is not known to have lost them.
    return {
        (path, type_): text
        for path, type_, kind, params, text in rows
        if kind in (*schema.MODULE_KINDS, "data") and (text or not params > 0)
    }
