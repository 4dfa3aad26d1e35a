"""Names for source files that say nothing of the folders they are in."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from nbprof.model.tree import unused_path

_ROOT = r"(?:[A-Za-z]:|~|\.\.)?[/\\]"
_ABSOLUTE = re.compile(_ROOT)
_WORD = r"""[^\s/\\'"(),;:]+"""
# A folder's name may have a few words, as a person's has. A web address is no path.
_IN_TEXT = re.compile(
    r"(?<![\w./\\)\]])(?<!http:)(?<!https:)"
    rf"{_ROOT}[/\\]?(?:{_WORD}(?: {_WORD}){{0,2}}[/\\]+)+(?:{_WORD})?"
)
_INSTALLED = ("site-packages", "dist-packages")


def relative_path(file: str) -> str:
    """The file as it was imported, such as "models/net.py", or else its name alone.

    A library's keeps "site-packages/" in front, by which findings tell it from the user's code.
    The working folder plays no part, as it may lie above the home folder.
    """
    if not _ABSOLUTE.match(file):
        # Generated code has names such as "<eval_with_key>.3 from /a/b.py:7".
        return with_relative_paths(file)
    parts = [part for part in re.split(r"[/\\]", file) if part] or [""]
    if installed := [at for at, part in enumerate(parts) if part in _INSTALLED]:
        return "/".join(parts[installed[-1] :])
    names = [*parts[:-1], parts[-1].removesuffix(".py")]
    if names[-1] == "__init__":
        names.pop()
    imported = (at for at in range(len(names)) if ".".join(names[at:]) in sys.modules)
    return "/".join(parts[next(imported, -1) :])


def relative_paths(files: Iterable[str]) -> dict[str, str]:
    """A relative path for each file. Two files never get the same one."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for file in sorted(set(files), key=lambda file: (bool(_ABSOLUTE.match(file)), file)):
        names[file] = unused_path(relative_path(file), taken)
        taken.add(names[file])
    return names


def with_relative_paths(text: str) -> str:
    """A sentence, with each absolute path in it made relative."""
    return _IN_TEXT.sub(lambda found: relative_path(found[0]), text)
