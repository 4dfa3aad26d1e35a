"""One line of the report."""

from __future__ import annotations

from typing import Literal, NamedTuple

from nbprof.result import Profile
from nbprof.units import format_ms

#: How far a time may be from the independent one.
TOLERANCE = 0.05
#: A stall can spoil any one timing, but cannot make a wrong figure right. So a few are tried.
ATTEMPTS = 4


class Outcome(NamedTuple):
    name: str
    expected: str
    got: str
    verdict: Literal["pass", "FAIL", "skipped"]
    #: What may explain the verdict.
    notes: tuple[str, ...] = ()


def judged(name: str, expected: str, got: str, passed: bool, profile: Profile | None) -> Outcome:
    """A failure carries the notes of the profile that it came from."""
    if passed:
        return Outcome(name, expected, got, "pass")
    return Outcome(name, expected, got, "FAIL", tuple(profile.notes) if profile else ())


def exact(name: str, expected: float, got: float, unit: str, profile: Profile) -> Outcome:
    shown = f"{got:,.0f} {unit}" if got == got else "missing"
    return judged(name, f"{expected:,.0f} {unit}", shown, got == expected, profile)


def close(name: str, expected_ms: float, got_ms: float, profile: Profile) -> Outcome:
    passed = abs(got_ms - expected_ms) <= TOLERANCE * expected_ms
    expected = f"{format_ms(expected_ms)} within {TOLERANCE:.0%}"
    got = format_ms(got_ms) if got_ms == got_ms else "missing"
    return judged(name, expected, got, passed, profile)


def all_pass(outcomes: list[Outcome]) -> bool:
    return all(outcome.verdict == "pass" for outcome in outcomes)
