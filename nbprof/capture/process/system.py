"""What the system tells of this process's memory, of its limit and of its workers."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nbprof.capture.backend.children import children
from nbprof.model.memory import CONTAINER, MACHINE, PROCESS

if sys.platform != "win32":
    import resource

#: The list of this process's control groups, and the folder that has them.
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SPARE_BYTES = 32 * 2**20


class Resident:
    """Reads the resident bytes, and how many of them are not files or shared memory.

    psutil opens Linux's file anew for each reading, which would be too slow between module calls.
    """

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/self/statm", os.O_RDONLY)

    def read(self) -> tuple[int, int]:
        if (file := self._file) is not None:
            try:
                _, resident, shared, _, _, _, _ = os.pread(file, 128, 0).split()
                pages = int(resident)
                return pages * mmap.PAGESIZE, (pages - int(shared)) * mmap.PAGESIZE
            except (OSError, ValueError):  # The user's code closed the file.
                self._file = None
        found = psutil.Process().memory_info()
        return found.rss, found.rss - getattr(found, "shared", 0)

    def close(self) -> None:
        self.read()  # Its number may have gone to another file.
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def highest_resident() -> int:
    """The most that the process has ever had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def workers() -> dict[psutil.Process, int]:
    """The children that `multiprocessing` has started, with their resident bytes."""
    found = {}
    for child in children():
        with suppress(psutil.Error, ValueError):  # It has just ended.
            process = psutil.Process(child.pid)
            found[process] = process.memory_info().rss
    return found


def unshared_bytes(process: psutil.Process) -> int:
    """The pages that no other process has. The system takes milliseconds to count them."""
    with suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return 0


class Limit(NamedTuple):
    bytes: int
    #: As `ProcessMemory.limit_source`.
    source: str


def limit() -> Limit:
    """The lowest limit. The process's own is on its address space, of which less is resident."""
    own = [Limit(soft, PROCESS) for soft, _ in _own_limits().values()]
    return min([*_fixed_limits(), *own])


def _own_limits() -> dict[int, tuple[int, int]]:
    """The soft and the hard limit of each kind that is set. Only Linux enforces them."""
    if sys.platform != "linux":
        return {}
    limits = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return {kind: pair for kind, pair in limits.items() if pair[0] > 0}


class Spare:
    """Room in which to sum events, when the process has run into a limit of its own.

    A soft limit is raised meanwhile. Under a hard one, the room is set aside while the cell runs.
    """

    def __init__(self) -> None:
        self._set_aside: mmap.mmap | None = None
        self._raised: dict[int, tuple[int, int]] = {}

    def set_aside(self) -> None:
        self.close()
        if any(soft == hard for soft, hard in _own_limits().values()):
            with suppress(OSError):
                self._set_aside = mmap.mmap(-1, SPARE_BYTES, flags=mmap.MAP_PRIVATE)

    def use(self) -> None:
        self.close()
        self._raised = _own_limits()
        for kind, (_, hard) in self._raised.items():
            resource.setrlimit(kind, (hard, hard))

    def close(self) -> None:
        """Leave the process as it was found."""
        self._set_aside = None
        while self._raised:
            resource.setrlimit(*self._raised.popitem())


@functools.cache
def _fixed_limits() -> tuple[Limit, ...]:
    limits = [Limit(psutil.virtual_memory().total, MACHINE)]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # Without a limit there is no file, or it says "max".
            limits.append(Limit(int(file.read_text()), CONTAINER))
    return tuple(limits)


def _limit_files() -> list[Path]:
    """Those of the process's control group and of the groups above it, in version 1 or 2."""
    files = []
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                group = Path(path.lstrip("/"))
                files += [GROUPS / controllers / above / name for above in (group, *group.parents)]
    return files


def room(found: Limit) -> tuple[int, int]:
    """The bytes that are still free under the limit, and those that other processes have."""
    own = psutil.Process().memory_info()
    if found.source == MACHINE:
        free = psutil.virtual_memory().available
        return free, max(found.bytes - free - own.rss, 0)
    used = own.rss
    if found.source == PROCESS:  # A limit below the address space is on its data alone.
        used = own.vms if own.vms <= found.bytes + SPARE_BYTES else own.data
    return max(found.bytes - used, 0), 0


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


class Malloc(NamedTuple):
    handed_out_bytes: int
    #: What it holds beside that.
    free_bytes: int


@functools.cache
def _mallinfo() -> Any:
    read = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is not None:
        read.restype = _MallocInfo
    return read


def malloc() -> Malloc | None:
    """Only glibc tells. It goes through every free block, which can take a millisecond."""
    if (read := _mallinfo()) is None:
        return None
    found = read()
    return Malloc(found.uordblks + found.hblkhd, found.fordblks)
