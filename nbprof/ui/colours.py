"""Colours that read on both a light and a dark page. The style model takes them from here."""

NAMED = {
    "forward": "#4a90d9",
    "backward": "#f0a04b",
    "memory": "#9580d8",
    "worse": "#e2605a",
    "better": "#35a68a",
    "neutral": "#9aa3ad",
}

#: Pale fills under `INK`. The classes with the most self time take the first ones.
CLASSES = (
    "#8fbcec",
    "#f6c28b",
    "#9dd5c0",
    "#c3b5ee",
    "#f2aeb0",
    "#e4dc92",
    "#9bd6e4",
    "#e7b5dc",
    "#bdd99c",
)
#: Forward and backward spans outside the selection.
DIMMED = ("#d3e1f1", "#f3e2cf")
OTHER_CLASSES = "#d5dae0"
INK = "#1c2128"

#: From much less, through no change, to much more.
CHANGE_SCALE = ((0.0, "#4cbb9f"), (0.5, "#e4e7ea"), (1.0, "#ee7d77"))
#: The change, in percent, at which the scale ends.
CHANGE_RANGE = 50


def of_bar(measure: str) -> str:
    """The colour of a bar that draws the column `measure` in one piece."""
    if measure.endswith("_bytes"):
        return NAMED["memory"]
    return NAMED["backward" if "_bwd_" in measure else "forward"]
