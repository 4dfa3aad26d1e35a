"""One line of progress that is rewritten in place, in a notebook or a terminal."""

from __future__ import annotations

import html
import shutil
import sys
import threading
import time
from typing import Any

#: A log cannot be rewritten, so it gets a new line, and no more often than this.
LOG_INTERVAL_S = 30.0


def in_kernel() -> bool:
    """Whether output goes to a notebook. This never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class StatusLine:
    """Appears on first use: as an output of its own in a kernel, and on stderr elsewhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: Any = None
        self._width = 0
        self._next_log_s = 0.0

    def show(self, text: str) -> None:
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
        with self._lock:
            if in_kernel():
                markup = f'<span style="opacity:0.7">{html.escape(text)}</span>'
                self._publish({"text/plain": text, "text/html": markup})
            elif getattr(sys.stderr, "isatty", bool)():
                text = text[: shutil.get_terminal_size().columns - 1]
                self._write(f"\r{text:<{self._width}}")
                self._width = len(text)
            elif time.monotonic() >= self._next_log_s:
                self._write(f"{text}\n")
                self._next_log_s = time.monotonic() + LOG_INTERVAL_S

    def close(self, text: str = "") -> None:
        """Leave `text` in the line's place, or nothing."""
        self._next_log_s = 0.0
        if text:
            self.show(text)
        with self._lock:
            if self._width:
                self._write("\n" if text else f"\r{'':<{self._width}}\r")
            if self._handle and not text:
                self._publish({"text/plain": ""})
            self._handle, self._width = None, 0

    def _publish(self, bundle: dict[str, str]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    @staticmethod
    def _write(text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
