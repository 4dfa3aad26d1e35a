"""Tells which of dynamo's guards is the reason for a recompilation.

Dynamo gives the first guard that failed for each graph that it has. Most of those only say that the
graph was made for another case, such as evaluation. The one to mend is that of the graph which is
most like the new one.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

# Splits a guard such as `check_tensor(L['x'], torch.float32, size=[2, 8])` into its conditions.
_CONDITIONS = re.compile(r", (?![^\[]*\])|,(?=\")")


class Asked(NamedTuple):
    """A function's cached graphs, and dynamo's reason why each could not run."""

    cache: Any
    reasons: list[str]


def nearest_failure(asked: Asked, result: Any) -> str | None:
    """The failed guard of the nearest graph. `result` is what dynamo made of the frame, if any.

    Among graphs that are equally near, or with no new graph, the commonest kind of failure wins.
    """
    texts = list(map(_text, asked.reasons))
    new = _conditions(getattr(result, "guarded_code", result))
    distances = [len(_conditions(entry) - new) for entry in _entries(asked.cache)] if new else []
    if len(distances) != len(texts):
        distances = [0] * len(texts)
    kinds = [re.sub(r"\d+", "", text) for text in texts]
    counts = Counter(kinds)
    order = sorted(range(len(texts)), key=lambda n: (distances[n], -counts[kinds[n]]))
    return texts[order[0]] if order else None


def _entries(cache: Any) -> Iterator[Any]:
    """Older torch links the entries, and newer torch lists them."""
    if isinstance(cache, list):
        yield from cache
    else:
        while cache is not None:
            yield cache
            cache = getattr(cache, "next", None)


def _conditions(guarded: Any) -> set[tuple[str, str]]:
    """What a graph's guards ask for, each with the start of its guard, which names the value.

    Strides follow from sizes as a rule, so they would count one difference twice.
    """
    guards = getattr(getattr(guarded, "guard_manager", None), "code_parts", ())
    return {
        (conditions[0], condition)
        for conditions in map(_CONDITIONS.split, guards)
        for condition in conditions
        if not condition.startswith("stride=")
    }


def _text(reason: str) -> str:
    """The guard that failed, without dynamo's number for the graph and its comments."""
    first = reason.strip().partition("\n")[0]
    return re.sub(r"^!?[\d/_]+: |\s+# .*", "", first)
