"""What an optional part of a profile, such as its steps, adds to the views.

Each file in features/ declares one `Feature`, and features/__init__.py lists them. Its functions
return nothing for a profile, or a comparison, that lacks the part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbprof.ui.header import Fact
from nbprof.ui.view_model import ViewModel


@dataclass(frozen=True)
class Mark:
    """A word or two beside a row's name. The row's details give the explanation."""

    text: str
    help: str
    #: Drawn in red, as something to mend.
    alert: bool = False
    #: The one view that shows it, if it is a figure of that view's.
    view: str | None = None


@dataclass(frozen=True)
class Listing:
    """A short table below the tree, in text and in Markdown. Its cells are plain text."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The headings of the columns that are aligned to the right.
    numbers: Sequence[str] = ()
    #: In text, the last column is clipped only by a terminal's edge, as suits a line of code.
    runs_on: bool = False


@dataclass(frozen=True)
class Feature:
    name: str
    #: Items for the header, after the leading figures.
    facts: Callable[[ViewModel], Sequence[Fact]] = lambda model: ()
    #: Marks for rows, by path.
    marks: Callable[[ViewModel], Mapping[str, Sequence[Mark]]] = lambda model: {}
    #: Listings for a view.
    listings: Callable[[ViewModel, str], Sequence[Listing]] = lambda model, view: ()
    #: What the browser gets with the tree, as `store.data.features[name]`. With `None`, the
    #: feature of the same name in web/features.js is left out.
    data: Callable[[ViewModel], Any] = lambda model: None
    #: How to make what is large or seldom used, by the name that `store.resources.json` takes.
    resources: Callable[[ViewModel], Mapping[str, Callable[[], Any]]] = lambda model: {}
