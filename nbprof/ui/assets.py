"""The explorer's JavaScript and CSS, read from web/."""

from __future__ import annotations

import gzip
import re
from base64 import b64encode
from functools import cache
from importlib.resources import files

from nbprof.ui import colours

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_NAMED_EXPORT = re.compile(r"^export (?!default\b)", re.MULTILINE)


def _read(name: str) -> str:
    return (files("nbprof.ui") / "web" / name).read_text(encoding="utf-8")


@cache
def script(entry: str) -> str:
    """`entry` and all that it imports, as the single module that a widget or a page can hold.

    The files then share one scope, so their top-level names must differ and imports cannot rename.
    """
    bodies: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in bodies:
            source = _read(name)
            for imported in _IMPORT.findall(source):
                add(imported)
            bodies[name] = _NAMED_EXPORT.sub("", _IMPORT.sub("", source))

    add(entry)
    return "\n".join(bodies.values())


@cache
def style(host: str) -> str:
    """The explorer's style sheet, those of the features, then that of `host`: widget or page."""
    names = sorted(file.name for file in (files("nbprof.ui") / "web").iterdir())
    others = {"explorer.css", "widget.css", "page.css"}
    added = [name for name in names if name.endswith(".css") and name not in others]
    sheets = "".join(map(_read, ["explorer.css", *added, f"{host}.css"]))
    variables = "".join(f"--nbprof-{key}: {value}; " for key, value in colours.NAMED.items())
    return f".nbprof {{ {variables}}}\n{sheets}"


def embedded(name: str, data: bytes) -> str:
    """A resource as an element for web/embedded.js. In base64, no name in it can close the tag."""
    return f'<script type="application/gzip" id="nbprof-{name}">{b64encode(data).decode()}</script>'


@cache
def plotly_gzipped() -> bytes:
    """The plotly.js that comes with the Python package, so that no chart needs a network."""
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), compresslevel=3, mtime=0)
