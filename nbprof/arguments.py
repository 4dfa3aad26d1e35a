"""Options that the cell magic and the command line share."""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbprof import schema

#: Files of code and of weights, which a slip on the line must not cost the user.
_WORK_SUFFIXES = (".py", ".ipynb", ".pt", ".pth", ".ckpt", ".safetensors")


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
