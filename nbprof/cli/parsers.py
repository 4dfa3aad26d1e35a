"""The arguments of each command."""

from __future__ import annotations

import argparse
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nbprof._version import __version__
from nbprof.arguments import (
    add_capture_options,
    add_verbatim_option,
    add_view_options,
    explained,
    output_file,
    step_range,
)

#: The exit code for a fault in the arguments or the files. A regression exits with 1.
FAULT = 2
#: The exit code after Ctrl-C, as shells report it.
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(FAULT, f"{self.prog}: {explained(message)}. See {self.prog} --help.\n")


def _name(word: str) -> str:
    """An output's name. A notebook's `!` line passes on the braces that it could not fill in."""
    if field := re.search(r"\{[A-Za-z_].*?\}", os.path.basename(word)):
        raise argparse.ArgumentTypeError(f"{field[0]} in {word} was not filled in")
    return word


def _file(word: str) -> Path:
    return output_file(_name(word))


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--csv", metavar="FILE", type=_file, help="write the table")
    parser.add_argument("--html", metavar="FILE", type=_file, help="write the explorer")
    parser.add_argument(
        "--markdown", action="store_true", help="print Markdown, for a pull request, not the tree"
    )
    add_view_options(parser)
    add_verbatim_option(parser)


def _step_list(word: str) -> int | slice | list[int]:
    if re.fullmatch(r"\d+(,\d+)+", word):
        return [int(step) for step in word.split(",")]
    return step_range(word)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=_step_list, help="take only these steps, such as 17, 3,17 or 1: or ::50"
    )
    parser.add_argument(
        "--section", metavar="NAME", help="take only the time in this section, by name or path"
    )
    _add_phase(parser)


def _add_phase(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--phase", choices=("train", "eval"), help="take only training, or only evaluation"
    )


def _add_roofline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--roofline", action="store_true", help="print what bounds each row, not the tree"
    )
    for flag, what in (("--peak-flops", "FLOPs"), ("--bandwidth", "bytes")):
        explanation = f"the most {what} a second that the device can manage, such as 2e12"
        parser.add_argument(flag, metavar="N", type=_rate, help=explanation)


def _add_budgets(parser: argparse.ArgumentParser) -> None:
    for flag, budget, metavar, what in (
        ("--fail-over", "time", "TIME", "time is over this, such as 200ms"),
        ("--fail-peak", "peak", "SIZE", "peak memory is over this, such as 2GiB"),
        ("--fail-total", "total", "SIZE", "total memory is over this, such as 8GiB"),
        ("--fail-flops", "flops", "N", "FLOPs are over this, such as 4e9"),
    ):
        parser.add_argument(flag, dest=budget, metavar=metavar, help=f"exit with 1 if the {what}")


def wants_roofline(options: argparse.Namespace) -> bool:
    return bool(options.roofline or options.peak_flops or options.bandwidth)


def _rate(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0, such as 2e12")


def _percentage(word: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%|0", word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a percentage such as 10%")
    return float(word.removesuffix("%")) / 100


def run_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "nbprof",
        "Run a script and print its PyTorch models' time and memory, module by module.",
        usage="nbprof [options] script.py [ARGS ...]\n"
        "       nbprof [options] -m package.module [ARGS ...]\n"
        "       nbprof show FILE [options]\n"
        "       nbprof forecast FILE [options]\n"
        "       nbprof compare BEFORE AFTER [options]\n"
        "       nbprof check",
    )
    parser.add_argument("--version", action="version", version=f"nbprof {__version__}")
    parser.add_argument(
        "-o",
        dest="output",
        metavar="FILE",
        type=_name,
        help="save the profile; under torchrun, the folder that gets one file per rank",
    )
    _add_outputs(parser)
    add_capture_options(parser)
    _add_roofline(parser)
    _add_budgets(parser)
    parser.add_argument("--quiet", action="store_true", help="do not print the tree")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    # One remainder for both, as argparse would drop a `--` that follows a separate script.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _share(word: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(word.removesuffix("%"))) < math.inf:
            return number / 100 if word.endswith("%") else number
    raise argparse.ArgumentTypeError(f"{word!r} is not a share such as 1e-4 or 1%")


def parse_run(words: list[str]) -> argparse.Namespace:
    parser = run_parser()
    options = parser.parse_args(words)
    command = options.command[options.command[:1] == ["--"] :]
    if options.module is not None:
        if not options.module or options.module[0].startswith("-"):
            parser.error("-m needs a module's name, and nbprof's own options go before it")
        command = options.module + options.command
    if not command:
        parser.error("name a script to run, or use show, forecast, compare or check")
    options.script, *options.arguments = command
    options.ops |= wants_roofline(options) or options.flops is not None
    return options


def check_parser() -> argparse.ArgumentParser:
    return _Parser("nbprof check", "Prove nbprof's figures on this machine, and print a report.")


def show_parser() -> argparse.ArgumentParser:
    parser = _Parser("nbprof show", "Print a profile, or convert it to another format.")
    parser.add_argument("file", help="a .nbprof file, nbprof's CSV, a trace, or a folder of ranks")
    parser.add_argument("-o", dest="output", metavar="FILE", type=_file, help="write .nbprof")
    parser.add_argument(
        "--trace", metavar="FILE", type=_file, help="write the timeline for Perfetto"
    )
    _add_roofline(parser)
    _add_budgets(parser)
    _add_selection(parser)
    _add_outputs(parser)
    return parser


def forecast_parser() -> argparse.ArgumentParser:
    parser = _Parser("nbprof forecast", "Print the peak after a change, or what fits a budget.")
    parser.add_argument("file", help="a .nbprof file, a trace with memory, or a folder of ranks")
    parser.add_argument(
        "--checkpoint",
        metavar="NAME",
        action="append",
        help="a path or class to checkpoint; give it again for more",
    )
    parser.add_argument("--batch", metavar="FACTOR", type=float, help="such as 0.5 or 4")
    _add_phase(parser)
    parser.set_defaults(steps=None, section=None)
    parser.add_argument(
        "--fit",
        metavar="SIZE",
        help="find what fits in this, such as 16GiB; with no option, in the profile's device",
    )
    return parser


def compare_parser() -> argparse.ArgumentParser:
    parser = _Parser("nbprof compare", "Print what changed between two profiles.")
    parser.add_argument("before", help="the baseline, in any form that `nbprof show` opens")
    parser.add_argument("after", help="the profile to judge")
    for flag, limit, what in (
        ("--fail-over", "time", "the total or a model is slower"),
        ("--fail-peak", "peak", "the peak memory of the total or a model rose"),
        ("--fail-total", "total", "the total memory, with weights and optimizer state, rose"),
        ("--fail-flops", "flops", "the FLOPs of the total or a model rose"),
        ("--fail-calls", "calls", "a row's calls rose"),
    ):
        explanation = f"exit with 1 if {what} by more than this, such as 10%%"
        parser.add_argument(flag, dest=limit, metavar="PERCENT", type=_percentage, help=explanation)
    parser.add_argument(
        "--fail-error",
        dest="error",
        metavar="SHARE",
        type=_share,
        help="exit with 1 if the outputs of sides that ran in turn differ by more, such as 1e-4",
    )
    _add_selection(parser)
    _add_outputs(parser)
    return parser
