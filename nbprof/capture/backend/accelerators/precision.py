"""How exactly float32 matrices are multiplied: in full, in TF32 or in bfloat16.

From 2.9 torch has a setting for each backend beside the older one for all, and refuses to read the
older one when the two disagree.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch


def _backends() -> list[Any]:
    found = (
        getattr(backend, "matmul", None) for backend in (torch.backends.cuda, torch.backends.mkldnn)
    )
    return [backend for backend in found if hasattr(backend, "fp32_precision")]


def current() -> str:
    """The setting, in the words of `torch.set_float32_matmul_precision`."""
    if not (backends := _backends()):
        return torch.get_float32_matmul_precision()
    gpu, host = (backend.fp32_precision for backend in backends)
    return "medium" if host == "bf16" else "high" if gpu == "tf32" else "highest"


class Settings(NamedTuple):
    """The older setting, and each backend's own."""

    older: str
    by_backend: list[str]


def settings() -> Settings:
    older = "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    return Settings(older, [backend.fp32_precision for backend in _backends()])


def set_settings(wanted: Settings) -> None:
    torch.set_float32_matmul_precision(wanted.older)
    for backend, value in zip(_backends(), wanted.by_backend, strict=True):
        _restore(backend, value)


@contextmanager
def applied(precision: str) -> Iterator[None]:
    """Use this setting in the block, and then put the user's own back."""
    with ExitStack() as undo:
        if precision != current():
            undo.callback(set_settings, settings())
            torch.set_float32_matmul_precision(precision)
        yield


def _restore(backend: Any, value: str) -> None:
    # A value that was inherited from `torch.backends.fp32_precision` must go on following it.
    backend.fp32_precision = "none"
    if backend.fp32_precision != value:
        backend.fp32_precision = value
