"""The line after `%%modprof` as words, with the user's variables filled in."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from IPython.core.error import UsageError
from IPython.utils.text import DollarFormatter

# Quotes stay in a word, unlike in a shell: `models["a"]` needs them, as Windows paths need `\`.
_WORD = re.compile(r"""#.*|(?:"[^"]*"|'[^']*'|\{[^{}]*\}|\S)+""")


def usage_error(problem: object) -> UsageError:
    return UsageError(f"%%modprof: {' '.join(str(problem).split())}")


def split(line: str) -> list[str]:
    return [word for word in _WORD.findall(line) if not word.startswith("#")]


def unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def filled_in(line: str, namespace: dict[str, Any]) -> list[str]:
    """The words, with `{name}` and `$name` replaced. Raises a `UsageError` for an unknown name."""
    words: list[str] = []
    for word in split(line):
        option = word.partition("=")[0] if word.startswith("--") else "".join(words[-1:])
        if option == "--against":
            with suppress(Exception):  # In code, braces that name nothing are a set or a dict.
                word = DollarFormatter().vformat(word, (), dict(namespace))
            words.append(word)
        elif option in ("--csv", "--baseline"):
            words.append(_fill(word, namespace))
        else:
            words += split(_fill(word, namespace))  # One variable may hold several options.
    return words


def _fill(word: str, namespace: dict[str, Any]) -> str:
    formatter, text = DollarFormatter(), ""
    try:
        for literal, field, spec, conversion in formatter.parse(word):
            text += literal
            if field is None:
                continue
            if field.isidentifier() and field not in namespace:  # Such as `id`, a built-in too.
                raise NameError(f"name {field!r} is not defined")
            value = formatter.convert_field(eval(field, dict(namespace)), conversion)
            text += format(value, spec)
    except Exception as error:
        raise usage_error(
            f"cannot fill in {word}: {error}. For the signs themselves, write {{{{, }}}} or $$."
        ) from None
    return text
