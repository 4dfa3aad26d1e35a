"""Where running captures keep their partial profiles, and which of those the dead have left."""

from __future__ import annotations

import functools
import hashlib
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

#: Files are cleared once they are this old, and those of dead processes beyond this many.
KEPT_DAYS, KEPT_FILES = 7, 10
#: The endings of a file before and after its process's death was announced.
NEW, TOLD = ".jsonl", ".told"
#: How far a process's time of birth may be off.
_BIRTH_SLACK_S = 2.0


def folder() -> Path:
    return platformdirs.user_state_path("nbprof") / "running"


@functools.cache
def _machine() -> str:
    """A name for where process ids mean what they do here. A home folder may be shared."""
    name = socket.gethostname()
    with suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def new_path() -> Path:
    """A name for a file of this process's. Old files are cleared on the way."""
    left_by_the_dead()
    return folder() / f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}{NEW}"


def _is_alive(pid: int, written: float) -> bool:
    """A process that was born after the last write only has the dead one's number."""
    try:
        process = psutil.Process(pid)
        is_writer = process.create_time() <= written + _BIRTH_SLACK_S
        return bool(is_writer and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def left_by_the_dead() -> list[Path]:
    """The files of this machine's processes that have died, the latest first. Clears old ones."""
    dead, cleared = [], []
    with suppress(OSError):
        for path in folder().glob("*-*-*.*"):
            with suppress(OSError, ValueError):
                (machine, pid, _), written = path.stem.split("-"), path.stat().st_mtime
                is_here = machine == _machine()
                if is_here and _is_alive(int(pid), written):
                    continue
                if time.time() - written > KEPT_DAYS * 24 * 3600:
                    cleared.append(path)
                elif is_here and path.suffix in (NEW, TOLD):
                    dead.append((written, path))
    paths = [path for _, path in sorted(dead, reverse=True)]
    for path in cleared + paths[KEPT_FILES:]:
        with suppress(OSError):
            path.unlink()
    return paths[:KEPT_FILES]


def has_news() -> bool:
    """Whether a process has died whose death has not been announced."""
    return any(path.suffix == NEW for path in left_by_the_dead())
