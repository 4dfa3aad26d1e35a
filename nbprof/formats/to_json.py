"""JSON for other programs: the browser, and Perfetto."""

from __future__ import annotations

import json
from dataclasses import is_dataclass
from typing import Any

import msgspec
import numpy as np


def to_json(value: Any) -> bytes:
    """Strict JSON, in which NaN is null."""
    try:
        return msgspec.json.encode(value, enc_hook=_native)
    except UnicodeEncodeError:
        # A name has a lone surrogate, which only the slower standard library can escape.
        lax = json.dumps(value, default=_native)
        return json.dumps(json.loads(lax, parse_constant=lambda _: None)).encode()


def _native(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return str(value)
    if is_dataclass(value):
        return vars(value)
    raise NotImplementedError(f"Cannot write a {type(value).__name__} as JSON")
