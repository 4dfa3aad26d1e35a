"""What each command does with its parsed arguments."""

from __future__ import annotations

import io
import os
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from nbprof import comparison
from nbprof.analysis.budgets import BUDGETS, over_budget, parse_budgets
from nbprof.analysis.roofline import attempt
from nbprof.arguments import capture_options, check_writable, output_file
from nbprof.cli import roofline
from nbprof.cli.parsers import FAULT
from nbprof.cli.script import launcher_rank, run_module, run_script
from nbprof.comparison.gate import LIMITS, regressions
from nbprof.errors import ProfileError
from nbprof.formats.redaction import redacted
from nbprof.loading import load
from nbprof.result import Profile, Views
from nbprof.ui import markdown, text


def run(options: Namespace) -> int:
    budgets = _budgets(options)
    job = launcher_rank()
    rank = job[0] if job else None
    output = _run_output(options.output, rank) if options.output else None
    scripts = [] if options.module else [options.script]
    _check_outputs(scripts, [output, options.csv, options.html], "script")
    stdout, stderr = sys.stdout, sys.stderr
    run_code = run_module if options.module else run_script
    profile, code = run_code(options.script, options.arguments, **capture_options(options))
    if profile is None:
        return code
    # The script's own streams are put back afterwards, for what it has left to run at exit.
    with redirect_stdout(_usable(stdout, sys.stdout)), redirect_stderr(_usable(stderr, sys.stderr)):
        fault = _deliver(profile, options, output, rank)
    return code or _check_budgets(profile, budgets) or fault


def _usable(original: TextIO, scripts: TextIO) -> TextIO:
    """The stream that nbprof started with, unless the script has closed or detached it."""
    usable: TextIO = io.StringIO()
    for stream in (scripts, original):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
            stream.isatty()
            usable = stream
    return usable


def _deliver(profile: Profile, options: Namespace, output: Path | None, rank: int | None) -> int:
    """Write and print a script's profile. Returns the exit code for any fault in that."""
    refusal = 0
    try:
        roofline.keep_limits(profile, options)
    except ProfileError as error:
        refusal, options.roofline = report(error), False
    if output and options.ops:
        attempt(profile._data())  # The roofline's limits cannot be measured anywhere else.
    fault = _write(
        options,
        (profile.save, output),
        (profile.to_csv, _of_rank(options.csv, rank)),
        (profile.to_html, _of_rank(options.html, rank)),
    )
    if not options.quiet and not rank:
        _print(profile, options, sys.stdout)
    return refusal or fault


def show(options: Namespace) -> int:
    budgets = _budgets(options)
    profile = _load_selection(options.file, options)
    roofline.keep_limits(profile, options)
    outputs = (
        (profile.save, options.output),
        (profile.to_csv, options.csv),
        (profile.to_html, options.html),
        (profile.to_chrome_trace, options.trace),
    )
    _check_outputs([options.file], [path for _, path in outputs])
    if options.markdown or options.roofline or not any(path for _, path in outputs):
        _print(profile, options, sys.stdout)
    fault = _write(options, *outputs)
    return _check_budgets(profile, budgets) or fault


def forecast(options: Namespace) -> int:
    profile, answers = _load_selection(options.file, options), []
    if options.checkpoint or options.batch is not None:
        batch = 1.0 if options.batch is None else options.batch
        answers.append(str(profile.forecast(options.checkpoint, batch)))
    if options.fit is not None or not answers:
        answers.append(str(profile.fit(options.fit)))
    _say("\n\n".join(answers), sys.stdout)
    return 0


def compare(options: Namespace) -> int:
    _check_outputs([options.before, options.after], [options.csv, options.html])
    result = comparison.compare(
        *(_load_selection(f, options) for f in (options.before, options.after))
    )
    fault = _write(options, (result.to_csv, options.csv), (result.to_html, options.html))
    _print(result, options, sys.stdout)
    limits = {name: getattr(options, name) for name in LIMITS}
    if all(limit is None for limit in limits.values()):
        return fault
    found = regressions(result._data(), limits)
    for sentence in found:
        print(f"nbprof: regression: {sentence}", file=sys.stderr)
    return 1 if found else fault


def report(error: ProfileError) -> int:
    print(f"nbprof: {error}", file=sys.stderr)
    return FAULT


def _budgets(options: Namespace) -> dict[str, float]:
    return parse_budgets({name: getattr(options, name) for name in BUDGETS})


def _check_budgets(profile: Profile, budgets: dict[str, float]) -> int:
    found = over_budget(profile._data(), budgets) if budgets else []
    for sentence in found:
        print(f"nbprof: {sentence}", file=sys.stderr)
    return 1 if found else 0


def _load_selection(file: str, options: Namespace) -> Profile:
    profile = load(file)
    if options.steps is None and options.section is None and options.phase is None:
        return profile
    try:
        return profile.select(options.steps, options.section, options.phase)
    except ProfileError as error:
        raise ProfileError(f"{file}: {error}") from None


def _run_output(word: str, rank: int | None) -> Path:
    try:
        if rank is None:
            return output_file(word)
        folder = Path(word).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return output_file(str(folder / f"rank{rank}.nbprof"))
    except ArgumentTypeError as error:
        raise ProfileError(f"Cannot write {word}: {error}.") from error
    except OSError as error:
        raise ProfileError(f"Cannot make the folder {word}: {error.strerror}.") from error


def _of_rank(path: Path | None, rank: int | None) -> Path | None:
    return path if path is None or rank is None else path.with_stem(f"{path.stem}.rank{rank}")


def _check_outputs(inputs: list[str], outputs: list[Path | None], role: str = "input") -> None:
    """Refuse outputs that would overwrite an input or each other."""
    files = [os.path.realpath(path) for path in outputs if path and check_writable(path)]
    for given in inputs:
        if os.path.realpath(os.path.expanduser(given)) in files:
            raise ProfileError(f"An output would overwrite the {role} {given}.")
    for file in files:
        if files.count(file) > 1:
            raise ProfileError(f"Two outputs would be written to {file}.")


def _write(options: Namespace, *outputs: tuple[Callable[..., object], Path | None]) -> int:
    """Write each output that was asked for. One that fails does not stop the others."""
    code = 0
    for write, path in outputs:
        try:
            if path:
                write(path, verbatim=options.verbatim)
        except ProfileError as error:
            code = report(error)
    return code


def _print(result: Views, options: Namespace, stream: TextIO) -> None:
    if isinstance(result, Profile) and options.roofline:
        _say(roofline.render(result._data(), options), stream)
        return
    render = markdown.render if options.markdown else text.render
    _say(
        render(redacted(result._data(), options.verbatim), view=options.view, depth=options.depth),
        stream,
    )


def _say(shown: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(shown.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would fail on the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
