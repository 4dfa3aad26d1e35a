"""The command line: profile a script, show or forecast a file, compare two, or check the tool."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from nbprof.cli import parsers
from nbprof.errors import ProfileError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:  # One inside a script is reported with the script's traceback.
        print("nbprof: interrupted.", file=sys.stderr)
        return parsers.INTERRUPTED


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["check"]:
        parsers.check_parser().parse_args(words[1:])
        from nbprof.selfcheck import check

        return 0 if check() else 1
    if words[:1] == ["show"]:
        command, options = "show", parsers.show_parser().parse_args(words[1:])
    elif words[:1] == ["forecast"]:
        command, options = "forecast", parsers.forecast_parser().parse_args(words[1:])
    elif words[:1] == ["compare"]:
        command, options = "compare", parsers.compare_parser().parse_args(words[1:])
    else:
        command, options = "run", parsers.parse_run(words)

    # Importing pandas takes a moment, which --help and a usage error need not wait for.
    from nbprof.cli import commands

    try:
        return int(getattr(commands, command)(options))
    except ProfileError as error:
        return commands.report(error)
