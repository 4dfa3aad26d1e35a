"""The hook on calls into compiled code."""

from nbprof.capture.backend.compiler.calls import is_recognised, watch

__all__ = ["is_recognised", "watch"]
