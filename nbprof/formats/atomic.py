"""Writing a file so that a failure leaves the old one intact."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nbprof.arguments import check_writable
from nbprof.errors import ProfileError


def as_path(path: object) -> Path:
    """The path that a user gave, with `~` filled in."""
    if not isinstance(path, str | os.PathLike):
        raise ProfileError(f"A file is named by a path, not by a {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ProfileError(f"{text!r} cannot be the name of a file.")
    return Path(os.path.expanduser(text))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once the block ends without an error."""
    given = as_path(path)
    if os.path.isdir(given):
        raise ProfileError(f"Cannot write {path}: it is a folder.")
    try:
        if (target := check_writable(given)) is None:
            # A pipe or a device, such as /dev/stdout, must be written to, not replaced.
            with given.open("wb") as file:
                yield file
            return
        draft = target.with_name(f".nbprof-{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ProfileError(f"Cannot write {path}: {error.strerror or error}.") from error
