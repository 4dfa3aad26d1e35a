"""Per-module time and memory of PyTorch models, in the notebook.

In IPython, `%load_ext nbprof` and put `%%modprof` on a cell. Elsewhere, use `nbprof.profile()`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbprof._version import __version__
from nbprof.errors import ProfileError

if TYPE_CHECKING:
    from nbprof.capture.largest_fit import fit
    from nbprof.capture.measure import measure
    from nbprof.capture.session import profile, step
    from nbprof.checkpointing import checkpoint, undo_checkpoint
    from nbprof.comparison import Comparison, compare
    from nbprof.loading import load, recover
    from nbprof.model.summary import Finding
    from nbprof.result import Profile
    from nbprof.selfcheck import check
    from nbprof.tuning.change import Change
    from nbprof.tuning.result import Tuning
    from nbprof.tuning.search import tune

__all__ = [
    "Change",
    "Comparison",
    "Finding",
    "Profile",
    "ProfileError",
    "Tuning",
    "__version__",
    "check",
    "checkpoint",
    "compare",
    "fit",
    "load",
    "measure",
    "profile",
    "recover",
    "step",
    "tune",
    "undo_checkpoint",
]

# Stored pickles name modules that have since moved.
__path__.append(f"{__path__[0]}/pickled")

# Names load on first use, so that opening a stored profile does not import torch.
_HOMES = {
    "Change": "tuning.change",
    "Comparison": "comparison",
    "Finding": "model.summary",
    "Profile": "result",
    "Tuning": "tuning.result",
    "check": "selfcheck",
    "checkpoint": "checkpointing",
    "compare": "comparison",
    "fit": "capture.largest_fit",
    "load": "loading",
    "measure": "capture.measure",
    "profile": "capture.session",
    "recover": "loading",
    "step": "capture.session",
    "tune": "tuning.search",
    "undo_checkpoint": "checkpointing",
}


def __getattr__(name: str) -> Any:
    if name in ("lightning", "torchprof", "transformers"):
        return importlib.import_module(f"nbprof.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'nbprof' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"nbprof.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """Register `%%modprof`. IPython calls this on `%load_ext nbprof`."""
    from nbprof.magic import register

    register(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    """Remove what `%load_ext nbprof` added."""
    from nbprof.magic import unregister

    unregister(ipython)
