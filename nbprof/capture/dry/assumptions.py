"""Where a dry run had to guess, or did not do what the code asked."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from nbprof.capture.carried_code import CarriedCode
from nbprof.capture.python_stack import is_ours, outward
from nbprof.model.notes import Note
from nbprof.units import listed

_TEXTS = {
    "branch": "A branch at {} depends on values that a dry run does not have. It was taken as {}.",
    "selection": "A shape at {} depends on values that a dry run does not have. Every element was "
    "taken to be selected, which takes the most memory.",
    "shape": "A shape at {} depends on values that a dry run does not have. It was worked out from "
    "made-up ones, and the real one may differ.",
    "value": "Values were read at {}, which a dry run does not have. They were taken to be 1, so "
    "whatever was printed or decided from them means nothing.",
    "save": "Nothing was written at {}: a dry run saves no checkpoint.",
}
#: What these decide by value changes no size.
_HARMLESS = ("torch.nn.init", "torch.amp.grad_scaler")
_PLUMBING = ("torch", "numpy", "safetensors", *sys.stdlib_module_names)


class Assumptions:
    def __init__(self, code: CarriedCode) -> None:
        self._code = code
        self._places: dict[tuple[str, object], dict[tuple[str, int], None]] = {}

    def add(self, kind: str, answer: object = None) -> None:
        """Take note of the line that is running. `kind` is a key of `_TEXTS`."""
        for frame in outward(sys._getframe()):
            home = str(frame.f_globals.get("__name__"))
            if home in _HARMLESS:
                return
            if not (is_ours(frame) or home.partition(".")[0] in _PLUMBING):
                place = frame.f_code.co_filename, frame.f_lineno
                self._places.setdefault((kind, answer), {})[place] = None
                return

    def notes(self) -> Iterator[str]:
        for (kind, answer), places in self._places.items():
            lines = [f"{self._code.name(file)}:{line}" for file, line in places]
            yield Note(_TEXTS[kind].format(listed(lines, 10), answer), "dry")
