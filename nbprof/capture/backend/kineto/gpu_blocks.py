"""Reads the GPUs' allocations and releases out of a Kineto result.

The event tree leaves out a GPU block that has no parent, and the flat events have no addresses.
In every version of torch the exported trace has both.
"""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from nbprof.attribution.recording import GPU_DEVICE_TYPES
from nbprof.capture.backend.kineto.quiet import silenced

# Only these events are decoded: the others are many, and Kineto does not escape their names.
_BLOCK = re.compile(rb'"name": *"\[memory\]",([^{}]*\{[^{}]*\})')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds": *(\d+)')


def read(result: Any) -> list[int]:
    """A flat list of the fields of `MEMORY`, with Unix times and system thread ids."""
    with tempfile.TemporaryDirectory(prefix="nbprof-") as folder:
        path = Path(folder, "trace.json")
        with silenced():
            result.save(str(path))
        text = path.read_bytes()
    base = int(match[1]) if (match := _BASE_TIME.search(text)) else 0
    fields: list[int] = []
    for event in json.loads(b"[%s]" % b",".join(b"{%s}" % found for found in _BLOCK.findall(text))):
        args = event["args"]
        if args["Device Type"] in GPU_DEVICE_TYPES:
            time = base + round(event["ts"] * 1e3)
            fields += (event["tid"], time, args["Bytes"], args["Addr"] % 2**63, args["Device Id"])
    return fields
