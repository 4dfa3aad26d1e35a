"""The explorer widget: a thin bridge to web/, which sorts, filters and draws in the browser."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

import anywidget
import ipywidgets
import pandas as pd
import traitlets
from IPython.display import display

from nbprof.analysis.selection import select
from nbprof.errors import ProfileError
from nbprof.formats.redaction import redacted
from nbprof.status_line import in_kernel
from nbprof.ui import assets, cells, payload
from nbprof.ui.fallback import show_static
from nbprof.ui.outline import check_depth
from nbprof.ui.view_model import Result, ViewModel, check_view


class Explorer(anywidget.AnyWidget):
    """The interactive tree of a profile or a comparison.

    `view`, `selected` and `rank` follow the screen and can be set. Running a cell again closes the
    explorers that it made before; displaying one brings it back.

    A notebook saves the widget's state and its static tree, so they are redacted unless `verbatim`.
    The browser asks the running kernel for the text that they lack.
    """

    _esm = assets.script("widget.js")
    _css = assets.style("widget")

    #: "cpu", "cuda" or "memory".
    view = traitlets.Unicode("cpu").tag(sync=True)
    #: The path of the selected row, if any.
    selected = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    #: The rank on screen, or `None` for the mean of all.
    rank = traitlets.Int(None, allow_none=True).tag(sync=True)

    layout: ipywidgets.Layout
    _payload = traitlets.Bytes().tag(sync=True)
    #: The CSS variable through which the explorer, once drawn, hides its static tree.
    _pair = traitlets.Unicode().tag(sync=True)

    def __init__(
        self,
        result: Result,
        view: str | None = None,
        depth: int | None = None,
        verbatim: bool = False,
    ) -> None:
        check_depth(depth)
        self._view_model = ViewModel(result)
        self._saved = (
            self._view_model if verbatim is True else ViewModel(redacted(result, verbatim))
        )
        self._depth = depth
        self._on_screen: dict[str, Any] | None = None
        super().__init__(view=self._saved.resolve(view), _payload=payload.main(self._saved, depth))
        self.on_msg(_answer)
        cells.adopt(self)

    @property
    def df(self) -> pd.DataFrame:
        """The rows on screen, in their order. A folded row gives the rows that it stands for.

        In the by-class view these are rows of `by_type()`. With steps chosen, they have those
        steps' figures.
        """
        screen = self._on_screen
        if screen is not None:
            model = self._view_model_of(screen["rank"])
            frame, rows = model.classes() if screen["byClass"] else model.df, screen["rows"]
            if steps := screen.get("steps"):
                # The browser's rows are those of the whole table, of which the steps may lack some.
                chosen = ViewModel(select(model.profile, steps, None))
                key, own = ("type", chosen.classes()) if screen["byClass"] else ("path", chosen.df)
                found = pd.Index(own[key]).get_indexer(pd.Index(frame[key].take(rows)))
                frame, rows = own, found[found >= 0]
        else:
            # No browser has reported yet, so these are the rows that it will start with.
            model = self._view_model_of(self.rank)
            opened = model.opened(self.view, self._depth)
            if self.selected in model.outline.position:
                opened[model.outline.ancestors(model.outline.position[self.selected])] = True
            frame, rows = model.df, model.outline.visible(opened)
            rows = rows if model.metrics(self.view) else []
        return frame.take(rows).reset_index(drop=True)

    def _view_model_of(self, rank: int | None) -> ViewModel:
        return self._view_model if rank is None else ViewModel(self._view_model.result, rank)

    @traitlets.validate("view")
    def _check_view(self, proposal: dict[str, Any]) -> str:
        return check_view(proposal["value"])

    @traitlets.validate("selected")
    def _check_selected(self, proposal: dict[str, Any]) -> str | None:
        path: str | None = proposal["value"]
        if path and path not in self._view_model.outline.position:
            self._view_model_of(self.rank).outline.find(path)
        return path or None

    @traitlets.validate("rank")
    def _check_rank(self, proposal: dict[str, Any]) -> int | None:
        rank: int | None = proposal["value"]
        self._view_model_of(rank)
        return rank

    @traitlets.default("_pair")
    def _new_pair(self) -> str:
        return f"--nbprof-{uuid4().hex}"

    def close(self) -> None:
        if self.comm is not None:
            super().close()
            self.layout.close()
            # ipywidgets masks its display method with None: the first in 7, the second in 8.
            for name in ("_ipython_display_", "_repr_mimebundle_"):
                self.__dict__.pop(name, None)

    def _ipython_display_(self) -> None:
        if self.comm is None:
            self._model_id = self._on_screen = None
            self.layout, self._pair = ipywidgets.Layout(), self._new_pair()
            self.open()
            cells.adopt(self)
        saved = self._saved if self.rank is None else ViewModel(self._saved.result, self.rank)
        show_static(saved, self.view, self._depth, pair=self._pair)
        if in_kernel():
            data, metadata = self._repr_mimebundle_() or ({}, {})
            display({**data, "text/plain": ""}, metadata=metadata, raw=True)

    def __repr__(self) -> str:
        return f"Explorer(view={self.view!r}, selected={self.selected!r})"


def _answer(explorer: Explorer, message: dict[str, Any], buffers: list[bytes]) -> None:
    """Take a report of the rows on screen, or send the traits or a resource that it asks for."""
    if "resend" in message:
        explorer.send_state(["view", "selected", "rank"])
        return
    if "onScreen" in message:
        explorer._on_screen = message["onScreen"]
        return
    name = message["resource"]
    try:
        model = explorer._view_model
        data = payload.verbatim(model) if name == "verbatim" else payload.resources(model)[name]()
    except (ImportError, ProfileError) as error:
        explorer.send({"resource": name, "error": str(error)})
    else:
        explorer.send({"resource": name}, [data])
