"""Running an unchanged script as `__main__`, inside a capture."""

from __future__ import annotations

import builtins
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from nbprof.capture.tracebacks import drop_own_frames
from nbprof.cli.parsers import INTERRUPTED
from nbprof.errors import ProfileError
from nbprof.result import Profile


def launcher_rank() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torchrun or its like started it."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def run_script(script: str, arguments: list[str], **options: Any) -> tuple[Profile | None, int]:
    """Run it as Python would, and return its profile and exit code.

    The script takes over `sys.argv`, `sys.path[0]` and `__main__` for the rest of the process.
    There is no profile if it does not compile. `options` are `Capture`'s.
    """
    __tracebackhide__ = True
    filename = os.path.abspath(script)
    try:
        code = compile(Path(filename).read_bytes(), filename, "exec", dont_inherit=True)
    except OSError as error:
        raise ProfileError(f"Cannot run {script}: {error.strerror or error}.") from error
    except (SyntaxError, ValueError) as error:
        return None, _exit_code(error)

    from nbprof.capture.session import Capture

    main = ModuleType("__main__")
    vars(main).update(
        __file__=filename,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", filename),
    )
    sys.modules["__main__"] = main
    sys.argv = [script, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(filename))

    # A script often leaves its process group before it ends, so the environment is asked instead.
    process, rank = os.getpid(), launcher_rank()
    capture = Capture(namespace=vars(main), **options)
    ending: BaseException | None = None
    capture.start()
    try:
        exec(code, vars(main))
    except BaseException as error:
        if os.getpid() != process:
            raise
        ending = error
    if os.getpid() != process:
        sys.exit()  # A forked child must not write over its parent's profile.
    clean = isinstance(ending, SystemExit) and ending.code in (None, 0)
    try:
        capture.stop(None if clean else ending)
    except KeyboardInterrupt as error:  # It was held back until the profile was ready.
        ending = ending or error
    if rank:
        capture.profile.summary.rank, capture.profile.summary.world_size = rank
    return capture.profile, 0 if ending is None else _exit_code(ending)


def _exit_code(ending: BaseException) -> int:
    """Report how the script ended, as Python would and without our own frames."""
    if not isinstance(ending, SystemExit):
        drop_own_frames(ending)
        sys.excepthook(type(ending), ending, ending.__traceback__)
        return INTERRUPTED if isinstance(ending, KeyboardInterrupt) else 1
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    with suppress(OSError, ValueError):  # The script has closed it.
        print(ending.code, file=sys.stderr)
    return 1
