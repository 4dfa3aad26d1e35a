"""Texts that are not source code but may quote it: settings, dynamo's reasons, and notes."""

from __future__ import annotations

import ast
import re
import warnings

from nbprof.formats.redaction.code import BLANK, blank_code, spans
from nbprof.formats.redaction.paths import with_relative_paths
from nbprof.model.memory import POST_MORTEM
from nbprof.model.notes import Note, kind_of

#: The settings of torch's own layers that are words from a fixed list.
_TORCH_SETTING = re.compile(
    r"\b(?:approximate|mode|padding|padding_mode|reduction)='(?:none|tanh|same|valid|zeros|reflect"
    r"|replicate|circular|constant|sum|mean|max|area|nearest(?:-exact)?|(?:bi|tri)?linear|bicubic)'"
)
_TENSOR_GUARD = re.compile(r"(tensor ')(.*)(' [a-z_ ]+ mismatch.*)")
# Not the apostrophe in a word such as "can't".
_QUOTE = re.compile(r"""['"](?!(?<=\w\w')(?:t|s)\b)""")
# A key may have a backtick of its own.
_NAME = re.compile(r"""`((?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^`'"])*)`""")


def blank_settings(extra_repr: str) -> str:
    """A module's `extra_repr` with "…" for quoted text, and with relative paths."""
    pieces, at = [], 0
    for span in spans(extra_repr):
        name = re.search(r"\w*=?$", extra_repr[max(at, span.start - 20) : span.start])
        literal = extra_repr[span.start : span.end]
        is_torchs = name and _TORCH_SETTING.fullmatch(name[0] + literal)
        pieces += [extra_repr[at : span.start], literal if is_torchs else blank_code(literal)]
        at = span.end
    return with_relative_paths("".join([*pieces, extra_repr[at:]]))


def blank_reason(reason: str) -> str:
    """A guard that failed, or the cause of a graph break, without the values that it quotes."""
    if guard := _TENSOR_GUARD.fullmatch(reason):
        # Dynamo puts quotes round the tensor's expression, which may have quotes of its own.
        return guard[1] + blank_code(guard[2]) + guard[3]
    if _is_expression(reason):
        return blank_code(reason)
    if quotes := list(_QUOTE.finditer(reason)):
        # Prose nests quotes without escaping them, so all from the first to the last one goes.
        first, last = quotes[0], quotes[-1]
        is_cut_short = first is last or not all(span.is_closed for span in spans(reason))
        rest = "" if is_cut_short else reason[last.end() :]
        reason = f"{reason[: first.start()]}{first[0]}{BLANK}{first[0]}{rest}"
    return with_relative_paths(reason)


def _is_expression(text: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def blank_names(text: str) -> str:
    """Text in which Python stands between backticks, without the strings in that, such as keys."""
    return _NAME.sub(lambda name: f"`{blank_code(name[1])}`", text)


def blank_note(note: str) -> str:
    """A note with relative paths. One of the kind "fault" ends in an error, whose type stays."""
    text, kind = str(note), kind_of(note)
    if kind == "fault":
        text = re.sub(r"(: \w+)\(.*", r"\1.", text, count=1, flags=re.DOTALL)
    if kind == POST_MORTEM:
        text = blank_names(text)
    return Note(with_relative_paths(text), kind)
