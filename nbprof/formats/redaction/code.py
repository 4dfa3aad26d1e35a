"""Python source without its string literals and comments.

`tokenize` will not do: it gives up on a passage that begins or ends inside a statement, and what it
makes of an f-string depends on the Python that reads the profile, not on the one that ran the code.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator
from typing import NamedTuple

BLANK = "…"

_OPENING = r"""(?:(?<!\w)(?P<prefix>[rRbBuUfFtT]{1,2}))?(?P<quote>'''|\"\"\"|'|")"""
_IN_CODE = re.compile(rf"#[^\n]*|{_OPENING}")
_IN_FIELD = re.compile(rf"#[^\n]*|[][(){{}}:]|{_OPENING}")
_IN_STRING = re.compile(r"""\\[^{}]|['"{}\n]""")
_TWO_WORDS = re.compile(r"\b(?=(\w+)[ \t]+(\w+))")


class Span(NamedTuple):
    """A comment, or a string literal from its opening quote."""

    start: int
    end: int
    #: Empty for a comment.
    quote: str
    is_closed: bool = True


class _Open(NamedTuple):
    """What the scanner is in: a "text", or an f-string's "field", "bracket" or format "spec"."""

    part: str
    quote: str
    has_fields: bool = True


def spans(code: str) -> Iterator[Span]:
    """The comments and string literals. An f-string is one literal, with all that is in it."""
    at = 0
    while found := _IN_CODE.search(code, at):
        if found["quote"]:
            span = Span(found.start("quote"), *_end_of_string(code, found))
        else:
            span = Span(*found.span(), "")
        yield span
        at = span.end


def _opened(found: re.Match[str]) -> _Open:
    return _Open("text", found["quote"], bool(set((found["prefix"] or "").lower()) & {"f", "t"}))


def _end_of_string(code: str, opening: re.Match[str]) -> tuple[int, str, bool]:
    stack, at = [_opened(opening)], opening.end()
    while stack:
        inside = stack[-1]
        in_code = inside.part in ("field", "bracket")
        if not (found := (_IN_FIELD if in_code else _IN_STRING).search(code, at)):
            return len(code), opening["quote"], False
        sign, at = found[0], found.end()
        if in_code:
            if found["quote"]:
                stack.append(_opened(found))
            elif sign in "([{":
                stack.append(inside._replace(part="bracket"))
            elif sign in ")]}":
                stack.pop()
            elif sign == ":" and inside.part == "field":
                stack[-1] = inside._replace(part="spec")
        elif sign == "{" and inside.has_fields:
            if inside.part == "text" and code.startswith("{", at):
                at += 1
            else:
                stack.append(inside._replace(part="field"))
        elif inside.part == "spec":
            if sign == "}":
                stack.pop()
        elif code.startswith(inside.quote, found.start()):
            at = found.start() + len(stack.pop().quote)
    return at, opening["quote"], True


def blank_code(code: str) -> str:
    """Code that begins outside a string, with "…" for each string and no comment.

    Every line keeps its number and its indentation.
    """
    pieces, at = [], 0
    for span in spans(code):
        before = code[at : span.start]
        pieces.append(before + _blank_string(code, span) if span.quote else before.rstrip(" \t"))
        at = span.end
    return "".join([*pieces, code[at:]])


def _blank_string(code: str, span: Span) -> str:
    closing = span.quote if span.is_closed else ""
    first, *others = code[span.start + len(span.quote) : span.end - len(closing)].split("\n")
    lines = [BLANK if first else ""]
    for line in others:
        text = line.lstrip(" \t")
        lines.append(line.removesuffix(text) + (BLANK if text else ""))
    # Only a backslash lets a string in single quotes go on.
    return span.quote + ("\n" if len(span.quote) == 3 else "\\\n").join(lines) + closing


def blank_lone_line(line: str) -> str:
    """A line whose surroundings are lost. All of it goes if it may be from inside a string."""
    found = list(spans(line))
    blanked = blank_code(line)
    reads_as_prose = any(
        not any(keyword.iskeyword(word) or keyword.issoftkeyword(word) for word in pair)
        for pair in _TWO_WORDS.findall(blanked)
    )
    if reads_as_prose or any(len(span.quote) == 3 or not span.is_closed for span in found):
        return BLANK
    return blanked


def string_starts(code: str) -> dict[int, int]:
    """For each line that begins inside a string, a line before it that does not. Both from 1."""
    starts: dict[int, int] = {}
    line, at = 1, 0
    for span in spans(code):
        line += code.count("\n", at, span.start)
        inner = range(line + 1, line + 1 + code.count("\n", span.start, span.end))
        starts |= dict.fromkeys(inner, starts.get(line, line))
        at = span.start
    return starts
