"""One use of `%%modprof`: its runs, and what becomes of their profile."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any

from nbprof.arguments import capture_options
from nbprof.capture.measure import Series
from nbprof.capture.session import Capture
from nbprof.comparison import Comparison
from nbprof.errors import ProfileError
from nbprof.magic.live import LiveLine
from nbprof.magic.options import Options
from nbprof.magic.output import Output
from nbprof.magic.words import usage_error
from nbprof.result import Profile
from nbprof.status_line import StatusLine, in_kernel


class Job:
    """Yields the runs to make. On exit, also after an error, stores and shows the profile."""

    def __init__(self, options: Options, namespace: dict[str, Any]) -> None:
        self._options, self._namespace = options, namespace
        self._output = Output(options.output, namespace)

    def __enter__(self) -> Series:
        options = self._options
        new_capture = partial(Capture, namespace=self._namespace, **capture_options(options))
        sides = {"the --against code": new_capture} if options.against else {}
        sides["the cell"] = partial(new_capture, options.models)
        line = None if options.quiet else StatusLine()
        self._series = Series(sides, options.warmup, options.repeat, line)
        watched = in_kernel() or sys.stderr.isatty()
        self._live = LiveLine(self._series, line) if line and watched else None
        return self._series

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._live:
            self._live.stop()
        with reporting("build the profile"):
            self._series.close()
            if profiles := self._series.profiles(error):
                self._deliver(Comparison(*profiles) if len(profiles) > 1 else profiles[0])
                return
            if isinstance(error, KeyboardInterrupt):
                # Or an earlier cell's profile would pass for this one's.
                unchanged = f"{self._options.output} is unchanged"
                print(
                    f"%%modprof was stopped before it had a profile, so {unchanged}.",
                    file=sys.stderr,
                )
        if isinstance(error, ProfileError):
            # Recording never began, and neither did the cell.
            raise usage_error(error) from None

    def _deliver(self, result: Profile | Comparison) -> None:
        options = self._options
        name = self._output.store(result)
        if options.csv:
            with reporting("write the CSV"):
                result.to_csv(options.csv, verbatim=options.verbatim)
        if not options.quiet:
            with reporting(f"show the profile, which is in {name}"):
                from nbprof.ui.display import show

                if options.baseline and isinstance(result, Profile):
                    result = Comparison(options.baseline, result)
                show(result._data(), options.view, options.depth, options.static, options.verbatim)


@contextmanager
def reporting(task: str) -> Iterator[None]:
    """Report a fault of ours in one line, so that it neither fails the cell nor hides its error."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ProfileError) else f"{type(error).__name__}: {error}"
        print(f"%%modprof could not {task}. {cause}", file=sys.stderr)
