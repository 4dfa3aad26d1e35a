"""Writing a file so that a failure leaves the old one intact."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nbprof.errors import ProfileError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once the block ends without an error."""
    given = Path(path).expanduser()
    target = given.resolve()
    if given.is_dir():
        raise ProfileError(f"Cannot write {path}: it is a folder.")
    draft = target.with_name(f".nbprof-{uuid.uuid4().hex}.tmp")
    try:
        if given.exists() and not given.is_file():
            # A pipe or a device, such as /dev/stdout, must be written to, not replaced.
            with given.open("wb") as file:
                yield file
            return
        if not target.parent.is_dir():
            raise ProfileError(f"Cannot write {path}: the folder {given.parent} does not exist.")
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
