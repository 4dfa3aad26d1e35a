"""What a capture can see that rules out checkpointing a module."""

from __future__ import annotations

from enum import Enum


class Obstacle(Enum):
    """The values are those of `details.checkpoint_obstacle`."""

    CHECKPOINTED = "checkpointed"
    INPUT_OVERWRITTEN = "input overwritten"
    KEEPS_ACTIVATION = "keeps activation"
    SHARED = "shared"
