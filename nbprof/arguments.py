"""Options that the cell magic and the command line share."""

from __future__ import annotations

import errno
import os
import re
import stat
import tempfile
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbprof.model import schema

#: Files of code and of weights, which a slip on the line must not cost the user.
_WORK_SUFFIXES = (".py", ".ipynb", ".pt", ".pth", ".ckpt", ".safetensors")
_STEPS = "a step such as 17, or a slice such as 100:110 or ::50, with no negative part"


def add_view_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--view",
        type=lambda view: schema.VIEW_ALIASES.get(view, view),
        choices=schema.VIEWS,
        help="the figures to show first",
    )
    parser.add_argument("--depth", metavar="N", type=at_least(0), help="open the tree to depth N")


def add_verbatim_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--verbatim",
        action="store_true",
        help="keep full paths, string literals, comments and error messages in what is written",
    )


def add_capture_options(parser: ArgumentParser) -> None:
    parser.add_argument("--ops", action="store_true", help="also record operators and FLOPs")
    parser.add_argument(
        "--no-memory", dest="memory", action="store_false", help="record times only, at less cost"
    )
    parser.add_argument(
        "--lines", action="store_true", help="also split each row's own time and memory by line"
    )
    parser.add_argument(
        "--steps",
        metavar="STEPS",
        type=step_range,
        help="record only these steps in full, such as 17, 100:110 or ::50, and just time the rest",
    )
    parser.add_argument(
        "--dry",
        action="store_true",
        help="work out memory and FLOPs without computing, allocating or changing anything",
    )
    parser.add_argument(
        "--device",
        metavar="GPU",
        type=lambda word: word.strip("'\""),
        help="with --dry, see whether it fits this card or size, such as A100-40GB or 24GiB",
    )


def capture_options(parsed: object) -> dict[str, Any]:
    """The keywords for `Capture`, from what `add_capture_options` has parsed."""
    names = "ops", "memory", "lines", "steps", "dry", "device"
    return {name: getattr(parsed, name) for name in names}


def explained(message: str) -> str:
    """An error of argparse's, which takes `-5:` for an option and so misses what is wrong."""
    hint = f": {_STEPS}" if message == "argument --steps: expected one argument" else ""
    return message.rstrip(".") + hint


def step_range(word: str) -> int | slice:
    """An argument type for one step's number, or a slice as Python writes it."""
    text = word.strip("'\"").strip()
    if not re.fullmatch(r"\d+|\d*:\d*(:\d*)?", text):
        raise ArgumentTypeError(f"{word!r} is not {_STEPS}")
    if text.isdecimal():
        return int(text)
    steps = slice(*(int(part) if part else None for part in text.split(":")))
    if steps.step == 0 or (steps.stop is not None and steps.stop <= (steps.start or 0)):
        raise ArgumentTypeError(
            f"{text} names no step: it reads as start:stop:stride, like a slice"
        )
    return steps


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
    if path.suffix in _WORK_SUFFIXES and os.path.isfile(path):
        raise ArgumentTypeError(f"a profile would overwrite the code or weights in {word}")
    try:
        check_writable(path)
    except OSError as error:
        raise ArgumentTypeError(error.strerror) from None
    return path.absolute()


def check_writable(path: Path) -> Path | None:
    """The file that a write to `path` replaces, or `None` for a pipe or device, which stays.

    Raises an `OSError` that names the cause if the write cannot succeed.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISREG(path.stat().st_mode):
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, f"{path} is not writable")
            return None
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    folder = target.parent
    if not folder.is_dir():
        raise OSError(errno.ENOENT, f"the folder {folder} does not exist")
    try:
        # The new file is made beside the old one, so the folder decides, even if the file exists.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, f"the folder {folder} is not writable") from error
    if folder.stat().st_mode & stat.S_ISVTX and target.exists():
        owners = 0, folder.stat().st_uid, target.stat().st_uid
        if os.geteuid() not in owners:
            raise OSError(errno.EPERM, f"in the folder {folder}, only its owner can replace a file")
    return target
