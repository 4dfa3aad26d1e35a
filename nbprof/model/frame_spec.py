"""What a frame declares beside its columns, so that no other file needs to name it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto


class Merge(Enum):
    """What the mean of several runs or ranks has of a frame."""

    #: Entries with the same `keys` become one, with their figures' mean and their first texts.
    MEAN = auto()
    #: That of the profile with the median time.
    TYPICAL = auto()
    #: The entries of every profile.
    ALL = auto()
    #: One entry for each value of `keys`: the one that sorts last.
    DISTINCT = auto()
    #: The merge makes it from the profiles' tables and steps.
    REBUILT = auto()


class Select(Enum):
    """What a selection of steps or of a section has of a frame."""

    #: Nothing, because it is known only for the whole run.
    NOTHING = auto()
    ALL = auto()
    #: The entries whose `time` falls in the selection.
    BY_TIME = auto()
    #: The entries whose column `part` names a selected part.
    BY_PART = auto()
    #: The selection makes it from the parts.
    REBUILT = auto()


@dataclass(frozen=True)
class FrameSpec:
    #: In order, with the type of their values.
    columns: dict[str, type]
    #: What it holds, for the attribute's docstring and the reference.
    help: str
    merge: Merge
    select: Select
    #: The columns that tell its entries apart, for `Merge.MEAN` and `Merge.DISTINCT`.
    keys: tuple[str, ...] = ()
    #: For `Merge.MEAN`: a profile with no value in a column had 0 there, and did not just lack it.
    absent_is_zero: bool = False
    #: For `Select.BY_TIME`. Where there is also a `duration_ms`, an entry's middle counts.
    time: str = "start_ms"
    #: A stored file is refused unless these have a value, within range, in every entry.
    required: tuple[str, ...] = ()
    #: For the reference: what a column holds here, where that is more exact than its own `help`.
    meanings: dict[str, str] = field(default_factory=dict)
