"""What a capture can see that rules out checkpointing a module."""

from __future__ import annotations

from enum import Enum


class Obstacle(Enum):
    """The values are those of `details.checkpoint_obstacle`."""

    CHECKPOINTED = "checkpointed"
    INPUT_OVERWRITTEN = "input overwritten"
    KEEPS_ACTIVATION = "keeps activation"
    CHANGES_BUFFER = "changes buffer"
    SHARED = "shared"


#: These also rule out every module that calls the one that has them.
RULE_OUT_CALLERS = (Obstacle.CHECKPOINTED, Obstacle.KEEPS_ACTIVATION, Obstacle.CHANGES_BUFFER)

#: Each follows the module's path.
REASONS = {
    Obstacle.CHECKPOINTED: "is checkpointed already, and nested checkpoints cannot be forecast.",
    Obstacle.INPUT_OVERWRITTEN: (
        "has its input changed in place, so it cannot run again in backward. Take the in-place "
        "operation out, or name modules inside it."
    ),
    Obstacle.KEEPS_ACTIVATION: (
        "keeps an activation in an attribute, so running it again would raise the peak. Stop "
        "keeping it, or name other modules."
    ),
    Obstacle.CHANGES_BUFFER: (
        "changes a buffer as it runs, so running it again would change the training. Name other "
        "modules."
    ),
    Obstacle.SHARED: (
        "is also called from elsewhere, and those calls would be checkpointed too. Name the "
        "modules that call it."
    ),
}
