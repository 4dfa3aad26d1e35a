"""The line after `%%modprof`, checked before the cell runs."""

from __future__ import annotations

import argparse
import ast
import keyword
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError

from nbprof.arguments import (
    add_capture_options,
    add_verbatim_option,
    add_view_options,
    at_least,
    explained,
    output_file,
)
from nbprof.errors import ProfileError
from nbprof.magic.output import DEFAULT, torch_content
from nbprof.magic.words import filled_in, split, unquoted, usage_error
from nbprof.result import Profile
from nbprof.tuning.result import GOALS, SECONDS, TOLERANCE

if TYPE_CHECKING:
    from torch import nn

#: A folder or a profile's suffix, outside any subscript.
_LIKE_A_FILE = re.compile(r"[/\\][^\]]*$|\.(nbprof|csv|tsv|json|gz|html)$", re.IGNORECASE)
_TUNING = {"goal": GOALS[0], "seconds": SECONDS, "tolerance": TOLERANCE}
_WITH_TUNE = {"tune", "models", "output", "csv", "static", "verbatim", "quiet", *_TUNING}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(f"{explained(message)}. See %%modprof --help for the options.")


def _variable(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a variable name")
    return word


def _code(word: str) -> str:
    if not (code := unquoted(word).strip()):
        raise argparse.ArgumentTypeError('it needs code to run, such as "old(x)"')
    return code


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="%%modprof", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help="limit the tree to these models, such as model, agent.policy or nets[0] "
        "(default: every model that runs)",
    )
    add(
        "-o",
        dest="output",
        metavar="NAME",
        type=_variable,
        default=DEFAULT,
        help=f"the variable that gets the Profile (default: {DEFAULT})",
    )
    add(
        "--csv",
        metavar="PATH",
        type=lambda word: output_file(unquoted(word)),
        help="also write the table to this file",
    )
    add_view_options(parser)
    add_capture_options(parser)
    add("--warmup", metavar="N", type=at_least(0), help="first run the cell N times")
    add("--repeat", metavar="N", type=at_least(1), help="run the cell N times and show the mean")
    other = parser.add_mutually_exclusive_group()
    other.add_argument(
        "--against",
        metavar="CODE",
        type=_code,
        help='run this code, such as "old(x)", and the cell in turn, and show the change from it; '
        "-o gets the Comparison (default: --warmup 2 --repeat 20)",
    )
    other.add_argument(
        "--baseline",
        metavar="NAME|FILE",
        help="show the change from this earlier Profile, or from a saved file",
    )
    other.add_argument(
        "--tune",
        action="store_true",
        help="try the changes that may help, and show those that do; -o gets the Tuning",
    )
    add("--goal", choices=GOALS, help="what --tune lowers (default: time)")
    add("--seconds", metavar="N", type=float, help=f"the time for --tune (default: {SECONDS})")
    add(
        "--tolerance",
        metavar="SHARE",
        type=float,
        help=f"how far --tune lets outputs and gradients differ (default: {TOLERANCE})",
    )
    add("--static", action="store_true", help="show a plain HTML tree instead of the widget")
    add_verbatim_option(parser)
    add("--quiet", action="store_true", help="display nothing")
    add("-h", "--help", action="help", help="print this instead of running the cell")
    return parser


def asks_for_help(line: str) -> bool:
    return not {"-h", "--help"}.isdisjoint(split(line))


@dataclass
class Options:
    models: dict[str, nn.Module]
    output: str
    csv: Path | None
    view: str | None
    depth: int | None
    ops: bool
    memory: bool
    lines: bool
    steps: int | slice | None
    dry: bool
    device: str | None
    warmup: int
    repeat: int | None
    against: str | None
    baseline: Profile | None
    tune: bool
    goal: str
    seconds: float
    tolerance: float
    static: bool
    verbatim: bool
    quiet: bool


def parse(line: str, namespace: dict[str, Any]) -> Options:
    """Read the options, with `{name}` and `$name` filled in. Raises a one-line `UsageError`."""
    given = vars(make_parser().parse_intermixed_args(filled_in(line, namespace)))
    output = given["output"]
    named = output in {re.split(r"[.\[]", text)[0] for text in given["models"]}
    if content := "the model" if named else torch_content(namespace.get(output)):
        raise usage_error(
            f"-o {output} would overwrite {content}. Choose another name, or del {output} first."
        )
    given["models"] = {text: _model(text, namespace) for text in given["models"]}
    if given["baseline"] is not None:
        given["baseline"] = _baseline(given["baseline"], namespace)
    _check_tuning(given)
    is_timed = given["against"] and not given["dry"]
    defaults = _TUNING | ({"warmup": 2, "repeat": 20} if is_timed else {"warmup": 0})
    given |= {name: value for name, value in defaults.items() if given[name] is None}
    return Options(**given)


def _check_tuning(given: dict[str, Any]) -> None:
    """Refuse the options that would go unheeded, with --tune or without it."""
    plain = vars(make_parser().parse_args([]))
    for name in sorted(given.keys() - _WITH_TUNE if given["tune"] else _TUNING):
        if given[name] != plain[name]:
            flag = f"--{'no-' * (plain[name] is True)}{name}"
            raise usage_error(f"{flag} {'does not go with' if given['tune'] else 'needs'} --tune.")


def _look_up(text: str, namespace: dict[str, Any], role: str) -> object:
    try:
        tree = ast.parse(text, mode="eval")
        if any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(tree)):
            raise usage_error(f"the {role} must be a variable, not the call {text}.")
        return eval(compile(tree, "<modprof>", "eval"), namespace)
    except UsageError:
        raise
    except SyntaxError:
        raise usage_error(f"the {role} must be a variable, not {text}.") from None
    except Exception as error:
        hint = "Leave it out if the cell builds it" if role == "model" else "No file has that name"
        raise usage_error(f"unknown {role} {text}: {error}. {hint}.") from None


def _model(text: str, namespace: dict[str, Any]) -> nn.Module:
    from torch import nn

    model = _look_up(text, namespace, "model")
    if not isinstance(model, nn.Module):
        raise usage_error(f"{text} is a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _baseline(text: str, namespace: dict[str, Any]) -> Profile:
    from nbprof.loading import load

    baseline: object = unquoted(text)
    if text in namespace or not os.path.exists(os.path.expanduser(text)):
        try:
            baseline = _look_up(text, namespace, "baseline")
        except UsageError:
            if baseline == text and not _LIKE_A_FILE.search(text):
                raise
    try:
        if isinstance(baseline, str | Path):
            return load(baseline)
    except ProfileError as error:
        raise usage_error(error) from None
    if not isinstance(baseline, Profile):
        raise usage_error(f"the baseline {text} is a {type(baseline).__name__}, not a Profile.")
    return baseline
