"""Options that the cell magic and the command line share."""

from __future__ import annotations

import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from nbprof import schema


def add_view_options(parser: ArgumentParser) -> None:
    parser.add_argument("--view", choices=schema.VIEWS, help="the figures to show first")
    parser.add_argument("--depth", metavar="N", type=at_least(0), help="open the tree to depth N")


def add_capture_options(parser: ArgumentParser) -> None:
    parser.add_argument("--ops", action="store_true", help="also record operators and FLOPs")
    parser.add_argument(
        "--no-memory", dest="memory", action="store_false", help="record times only, at less cost"
    )


def at_least(least: int) -> Callable[[str], int]:
    """An argument type for whole numbers from `least` up."""

    def convert(word: str) -> int:
        if not word.isdecimal() or int(word) < least:
            raise ArgumentTypeError(f"{word!r} is not a whole number of {least} or more")
        return int(word)

    return convert


def output_file(word: str) -> Path:
    """An argument type for a file to write once the run is over.

    It is checked now, so that no run is wasted, and made absolute, as the run may change folder.
    """
    path = Path(os.path.expanduser(word))
    if os.path.isdir(path) or word.endswith(("/", os.sep)):
        raise ArgumentTypeError(f"{word} is a folder, not a file")
    if not os.path.isdir(path.parent):
        raise ArgumentTypeError(f"the folder {path.parent} does not exist")
    if not os.path.exists(path) and not os.access(path.parent, os.W_OK):
        raise ArgumentTypeError(f"the folder {path.parent} is not writable")
    return path.absolute()
