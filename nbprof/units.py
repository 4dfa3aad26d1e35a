"""Numbers as people read them: three figures and a scaled unit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

MISSING = "–"
NS_PER_MS = 1e6

_TIME = (("ns", 1e-6), ("µs", 1e-3), ("ms", 1.0), ("s", 1e3))
_BYTES = tuple(
    (unit, 1024.0**power) for power, unit in enumerate(["B", "KiB", "MiB", "GiB", "TiB"])
)


def listed(names: Iterable[str], most: int = 5) -> str:
    """Such as "a, b and 3 more"."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def format_ms(value: float | None) -> str:
    """A time in milliseconds, such as "41.0 ms" or "1.20 s"."""
    return _scaled(value, _TIME)


def format_bytes(value: float | None) -> str:
    """A size, such as "96.4 MiB"."""
    return _scaled(value, _BYTES)


def _scaled(value: float | None, units: Sequence[tuple[str, float]]) -> str:
    if value is None or not math.isfinite(value):
        return MISSING
    if value == 0:
        return "0"
    unit, size = next((pair for pair in units if abs(value) / pair[1] < 999.5), units[-1])
    number = value / size
    whole = unit == units[0][0] and number == round(number)
    digits = 0 if whole or abs(number) >= 99.95 else 1 if abs(number) >= 9.995 else 2
    return f"{number:.{digits}f} {unit}".rstrip()


def needs_factor(ratio: float) -> bool:
    """Whether a change is too large to read as a percentage."""
    return ratio >= 10 or 0 < ratio < 0.01


def format_factor(ratio: float) -> str:
    """A ratio as so many times, with at least two figures."""
    if ratio in (0, math.inf):
        return "∞" if ratio else "0×"
    if not 0.0001 <= ratio <= 9999:
        return ">9999×" if ratio > 1 else "<0.0001×"
    digits = sum(ratio < edge for edge in (9.95, 0.995, 0.0995, 0.00995, 0.000995))
    return f"{ratio:.{digits}f}×"


def format_interval(low: float, high: float) -> str:
    """Two ratios as changes, such as "+24% to +36%", or both as factors if either needs that."""
    if math.isnan(low):
        return MISSING
    if needs_factor(low) or needs_factor(high):
        ends = [format_factor(ratio) for ratio in (low, high)]
    else:
        ends = [f"{round(100 * (ratio - 1)):+}%".replace("+0%", "0%") for ratio in (low, high)]
    return " to ".join(dict.fromkeys(ends))


def format_error(error: float) -> str:
    """A relative error to two figures, such as "0.012" or "3.1e-07"."""
    return MISSING if math.isnan(error) else "∞" if error > 1e300 else f"{error:.2g}"


def format_steps(steps: Iterable[int | range], most: int = 8) -> str:
    """Such as "step 3", or "steps 0 to 9, 17 and 20". They must be in order."""
    runs: list[list[int]] = []
    for entry in [steps] if isinstance(steps, range) else steps:
        for first, last in _runs(entry, most):
            if runs and runs[-1][1] == first - 1:
                runs[-1][1] = last
            else:
                runs.append([first, last])
    texts = [str(first) if first == last else f"{first} to {last}" for first, last in runs]
    if len(texts) > most:
        return f"steps {', '.join(texts[: most - 1])}, … {texts[-1]}"
    if len(texts) > 1:
        return f"steps {', '.join(texts[:-1])} and {texts[-1]}"
    return f"step{'s' * ('to' in texts[0])} {texts[0]}" if texts else "no step"


def _runs(steps: int | range, most: int) -> list[tuple[int, int]]:
    """The first and last step of each unbroken run. After `most` runs, only the last is given."""
    if not isinstance(steps, range):
        return [(steps, steps)]
    if steps.step == 1:
        return [(steps[0], steps[-1])] if steps else []
    return [(step, step) for step in (*steps[:most], *steps[most:][-1:])]
