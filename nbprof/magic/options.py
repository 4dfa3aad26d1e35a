"""The line after `%%modprof`, checked before the cell runs."""

from __future__ import annotations

import argparse
import ast
import keyword
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError
from IPython.utils.text import DollarFormatter

from nbprof.arguments import add_capture_options, add_view_options, at_least, output_file
from nbprof.errors import ProfileError
from nbprof.result import Profile

if TYPE_CHECKING:
    from torch import nn

# Quotes stay in a word, unlike in a shell: `models["a"]` needs them, as Windows paths need `\`.
_WORD = re.compile(r"""#.*|(?:"[^"]*"|'[^']*'|\S)+""")


def usage_error(problem: object) -> UsageError:
    return UsageError(f"%%modprof: {' '.join(str(problem).split())}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(f"{message.rstrip('.')}. See %%modprof? for the options.")


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _variable(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a variable name")
    return word


def _code(word: str) -> str:
    if not (code := _unquoted(word).strip()):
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
        default="_modprof",
        help="the variable that gets the Profile (default: _modprof)",
    )
    add(
        "--csv",
        metavar="PATH",
        type=lambda word: output_file(_unquoted(word)),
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
        metavar="NAME",
        help="show the change from this earlier Profile, or from a saved file",
    )
    add("--static", action="store_true", help="show a plain HTML tree instead of the widget")
    add("--quiet", action="store_true", help="display nothing")
    return parser


@dataclass
class Options:
    models: dict[str, nn.Module]
    output: str
    csv: Path | None
    view: str | None
    depth: int | None
    ops: bool
    memory: bool
    warmup: int
    repeat: int | None
    against: str | None
    baseline: Profile | None
    static: bool
    quiet: bool


def parse(line: str, namespace: dict[str, Any]) -> Options:
    """Read the options, with `{name}` and `$name` filled in. Raises a one-line `UsageError`."""
    with suppress(Exception):  # As in any magic, braces that name nothing stay as they are.
        line = DollarFormatter().vformat(line, (), dict(namespace))
    words = [word for word in _WORD.findall(line) if not word.startswith("#")]
    given = vars(make_parser().parse_intermixed_args(words))
    if given["output"] in {re.split(r"[.\[]", text)[0] for text in given["models"]}:
        raise usage_error(f"-o {given['output']} would overwrite the model. Choose another name.")
    given["models"] = {text: _model(text, namespace) for text in given["models"]}
    if given["baseline"] is not None:
        given["baseline"] = _baseline(given["baseline"], namespace)
    defaults = {"warmup": 2, "repeat": 20} if given["against"] else {"warmup": 0}
    given |= {name: value for name, value in defaults.items() if given[name] is None}
    return Options(**given)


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
        hint = " Leave it out if the cell builds it." if role == "model" else ""
        raise usage_error(f"unknown {role} {text}: {error}.{hint}") from None


def _model(text: str, namespace: dict[str, Any]) -> nn.Module:
    from torch import nn

    model = _look_up(text, namespace, "model")
    if not isinstance(model, nn.Module):
        raise usage_error(f"{text} is a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _baseline(text: str, namespace: dict[str, Any]) -> Profile:
    from nbprof.loading import load

    path = Path(_unquoted(text)).expanduser()
    is_file = text not in namespace and (path.exists() or path.suffix == ".nbprof")
    baseline = path if is_file else _look_up(text, namespace, "baseline")
    try:
        if isinstance(baseline, str | Path):
            return load(baseline)
    except ProfileError as error:
        raise usage_error(error) from None
    if not isinstance(baseline, Profile):
        raise usage_error(f"the baseline {text} is a {type(baseline).__name__}, not a Profile.")
    return baseline
