"""Opening a profile from any file or folder that holds one."""

from __future__ import annotations

import codecs
import glob
import os
import re
import stat
from functools import partial
from pathlib import Path

from nbprof.errors import ProfileError
from nbprof.formats import journal_folder, limits, recovery
from nbprof.formats.atomic import as_path
from nbprof.formats.csv.read import read_csv
from nbprof.model import schema
from nbprof.model.data import ProfileData, StrPath
from nbprof.result import Profile

_HEAD_BYTES = 64 * 1024
_GZIP_OR_JSON = re.compile(rb'\x1f\x8b|(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[{\]])')
#: A folder is read for the first of these that it holds.
_RANK_SUFFIXES = ((".nbprof",), (".json", ".json.gz"), (".csv",))


def load(path: StrPath) -> Profile:
    """Open a `.nbprof` file, nbprof's CSV, a torch.profiler trace, or a folder of ranks.

    Args:
        path: A file, whose format is told by its content, or a folder. A pattern such as
            `"logs/fit-*.nbprof"` picks the ranks of one job from a folder that holds several.

    Raises:
        ProfileError: If the file cannot be read, or is too large.
    """
    if not isinstance(path, str | os.PathLike):
        raise ProfileError(f"nbprof.load takes a path, not a {type(path).__name__}.")
    try:
        return Profile._of(_load(as_path(path)))
    except limits.TooLargeError as error:
        message = str(error)
    except MemoryError:
        message = f"{path} is too large: there is not enough memory to open it."
    # Raised out here, the error does not keep alive what had been read.
    raise ProfileError(message)


def _load(given: Path) -> ProfileData:
    try:
        if given.is_dir():
            return _load_ranks(given, _rank_files(given))
        if not given.exists() and (matches := sorted(glob.glob(str(given)))):
            return _load_ranks(given, [Path(match) for match in matches])
    except OSError as error:
        raise _unreadable(given, error) from None
    return _load_file(given)


def _unreadable(path: Path, error: OSError) -> ProfileError:
    return ProfileError(f"Cannot read {path}: {error.strerror or error}.")


def _load_file(path: Path) -> ProfileData:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ProfileError(f"Cannot read {path}: it is not a regular file.")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return _read(path, head)
    except OSError as error:
        raise _unreadable(path, error) from None


def _read(path: Path, head: bytes) -> ProfileData:
    if head.startswith(b"PK\x03\x04"):
        from nbprof.formats.store import read_store

        return read_store(path)
    if _GZIP_OR_JSON.match(head):
        from nbprof.formats.trace.read import read_trace

        return read_trace(path)
    if head.startswith(b"<!doctype html>") and b"<title>nbprof " in head:
        raise ProfileError(
            f"{path} is nbprof's HTML page, which opens in a browser. "
            "To load a profile again, store it with its save method."
        )
    blank = not head.removeprefix(codecs.BOM_UTF8).strip()
    if not blank and (profile := read_csv(path)):
        return profile
    if path.suffix == ".nbprof":
        cause = "it is empty" if blank else "it does not begin as a stored profile does"
        raise ProfileError(f"{path} is damaged: {cause}.")
    if blank:
        raise ProfileError(f"{path} is empty.")
    raise ProfileError(
        f"{path} is not a stored profile, a torch.profiler trace, "
        "or a CSV with a header row that has columns such as path and cpu_ms."
    )


def _rank_files(folder: Path) -> list[Path]:
    visible = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    for suffixes in _RANK_SUFFIXES:
        if files := [entry for entry in visible if entry.name.lower().endswith(suffixes)]:
            return files
    raise ProfileError(f"The folder {folder} holds no .nbprof, trace or CSV file.")


def _load_ranks(source: Path, files: list[Path]) -> ProfileData:
    from nbprof.analysis.ranks import mean_of_ranks

    profiles: dict[Path, ProfileData] = {}
    faults: dict[Path, str] = {}
    limits.FOLDER_FILES.check(len(files), source)
    held = 0
    for file in files:
        try:
            profiles[file] = _load_file(file)
        except ProfileError as error:
            faults[file] = str(error)
        else:
            held += _size(profiles[file])
            limits.FOLDER_BYTES.check(held, source)
    if not profiles:
        raise ProfileError(next(iter(faults.values())))

    advice = "Keep one job in a folder, or load a pattern such as 'folder/fit-*.nbprof'."
    by_rank: dict[int, Path] = {}
    for file, profile in profiles.items():
        rank = _rank(file, profile)
        if rank is None and len(files) == 1:
            return profile
        if rank is None:
            raise ProfileError(f"{file} is not the profile of a rank. {advice}")
        if by_rank.setdefault(rank, file) != file:
            raise ProfileError(f"{by_rank[rank]} and {file} are both rank {rank}. {advice}")
    sizes = sorted({profile.summary.world_size or 0 for profile in profiles.values()} - {0})
    if len(sizes) > 1:
        raise ProfileError(f"{source} mixes jobs of {sizes[0]} and {sizes[-1]} ranks. {advice}")

    ranks = {rank: profiles[file] for rank, file in by_rank.items()}
    mean = mean_of_ranks(ranks, check_rows=partial(limits.FRAME_ROWS.check, path=source))
    mean.notes[:0] = [
        f"A file was left out. {fault.replace(str(file), file.name)}"
        for file, fault in faults.items()
    ]
    return mean


def _size(profile: ProfileData) -> int:
    """Roughly the bytes that it takes in memory."""
    frames = (getattr(profile, name) for name in schema.FRAMES)
    size = sum(int(frame.memory_usage(deep=True).sum()) for frame in frames if len(frame))
    return size + len(repr((profile.notes, profile.env, profile.summary)))


def _rank(file: Path, profile: ProfileData) -> int | None:
    if profile.summary.rank is not None:
        return profile.summary.rank
    named = re.search(r"rank[-_]?(\d+)", file.name, re.IGNORECASE)
    return int(named[1]) if named else None


def recover() -> Profile:
    """The partial profile of the run that was killed last, as for want of memory.

    It has the rows so far, the memory over time, and in `summary.failure.path` the row that was
    running. Raises `ProfileError` if no killed run of this user's on this machine has left one.
    """
    if (profile := recovery.latest()) is None:
        raise ProfileError(
            "There is no profile to recover. A run leaves one only if it is killed after two "
            "seconds, or while its memory climbs fast. It is kept for "
            f"{journal_folder.KEPT_DAYS} days."
        )
    return Profile._of(profile)
