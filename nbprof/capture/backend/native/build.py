"""Has recorder.cpp compiled in the background, into the user's cache. It never imports torch.

A library is in the cache only once it has passed its trial, so that loading it is safe.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import platformdirs

from nbprof.status_line import StatusLine

SOURCE = Path(__file__).with_name("recorder.cpp")
#: A build that takes longer has failed.
TIME_LIMIT_S = 300
#: A build that failed is not tried again for this long.
RETRY_AFTER_S = 24 * 3600

_SILENT: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
_builders: dict[Path, subprocess.Popen[bytes] | None] = {}


def compiler() -> list[str]:
    """The command that compiles C++, or nothing if there is none."""
    if sys.platform == "darwin" and subprocess.call(["xcode-select", "-p"], **_SILENT):
        return []  # `c++` is then a stub that opens an installer.
    command = shlex.split(os.environ.get("CXX") or "c++")
    return [found, *command[1:]] if (found := shutil.which(command[0])) else []


@functools.cache
def _file_name() -> str:
    """It changes with the source and with any new installation of torch."""
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    home = Path(torch.origin).parent
    sizes = sorted((file.name, file.stat().st_size) for file in (home / "lib").iterdir())
    parts = SOURCE.read_bytes() + (home / "version.py").read_bytes() + ascii(sizes).encode()
    return f"recorder-{hashlib.sha256(parts).hexdigest()[:16]}.so"


def library_path() -> Path:
    """Where the library is, or would be. Why a build failed is beside it, in a `.log` file."""
    return platformdirs.user_cache_path("nbprof") / _file_name()


def has_just_failed(library: Path) -> bool:
    log = library.with_suffix(".log")
    return log.exists() and time.time() - log.stat().st_mtime < RETRY_AFTER_S


def start() -> Path | None:
    """Begin the build if it is needed. Returns the library's path, unless there will be none."""
    if os.environ.get("NBPROF_NATIVE") == "0" or sys.platform == "win32":
        return None
    with suppress(OSError, ValueError):
        library = library_path()
        if library not in _builders:
            _builders[library] = None
            if not (library.exists() or has_just_failed(library)) and compiler():
                _builders[library] = _launch(library)
        return library
    return None


def _launch(library: Path) -> subprocess.Popen[bytes]:
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # In a session of its own, the Ctrl-C that a kernel's whole group gets does not reach it.
    return subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.builder", str(library)],
        cwd=library.parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_roots())},
        start_new_session=True,
        **_SILENT,
    )


def _import_roots() -> list[str]:
    """Where this process finds packages, but for the user's folder, whose files may hide some."""
    own = str(Path(__file__).parents[len(__name__.split(".")) - 1])
    return [own, *(root for root in sys.path[1:] if os.path.isabs(root) and root != os.getcwd())]


def finished_library() -> Path | None:
    """The library's path, after any wait for its build, or `None` if there is none."""
    if (library := start()) is None:
        return None
    if (builder := _builders[library]) and builder.poll() is None:
        with closing(StatusLine()) as line, suppress(subprocess.TimeoutExpired):
            line.show("nbprof: compiling its recorder, which is needed once for this torch…")
            builder.wait(2 * TIME_LIMIT_S)
        _builders[library] = None
    return library if os.path.exists(library) else None
