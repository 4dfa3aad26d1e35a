"""Sizes as people and torch's errors write them."""

from __future__ import annotations

import re

from nbprof.errors import ProfileError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+) *(?:([KMGT])(i?)B?|B|bytes)?", re.IGNORECASE)


def parse_bytes(text: str) -> float:
    """The bytes in "16 GiB", "1.5GB" or "4096". A GB is 10**9 bytes, and a GiB 2**30."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ProfileError(f"{text!r} is not a size such as 16GiB, 500MB or a number of bytes.")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return float(number) * float(1024 if binary else 1000) ** power
