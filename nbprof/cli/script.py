"""Running an unchanged script or module as `__main__`, inside a capture."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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

    main = _new_main([script, *arguments], os.path.dirname(os.path.realpath(filename)))
    vars(main).update(
        __file__=filename, __cached__=None, __loader__=SourceFileLoader("__main__", filename)
    )
    return _run(partial(exec, code, vars(main)), main, options)


def run_module(name: str, arguments: list[str], **options: Any) -> tuple[Profile | None, int]:
    """As `run_script`, for `python -m name`. There is no profile if the module cannot be loaded."""
    __tracebackhide__ = True
    main = _new_main(["-m", *arguments], os.getcwd())
    # This is what `python -m` calls. The public `run_module` runs in another namespace.
    run = partial(runpy._run_module_as_main, name)  # type: ignore[attr-defined]
    profile, code = _run(run, main, options)
    return profile if main.__spec__ or code == 0 else None, code


def _new_main(argv: list[str], first_folder: str) -> ModuleType:
    import nbprof.capture.session  # noqa: F401  (The user's folder may shadow what it imports.)

    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = first_folder
    return main


def _run(run: Callable[[], object], main: ModuleType, options: Any) -> tuple[Profile, int]:
    __tracebackhide__ = True
    from nbprof.capture.session import Capture

    # A script often leaves its process group before it ends, so the environment is asked instead.
    process, rank = os.getpid(), launcher_rank()
    capture = Capture(namespace=vars(main), **options)
    ending: BaseException | None = None
    capture.start()
    try:
        run()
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
