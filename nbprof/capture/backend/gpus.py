"""The names by which the recorder knows the accelerators."""

from nbprof.capture.backend.accelerators import Synchroniser, capturing_graph, in_use

__all__ = ["Synchroniser", "capturing_graph", "in_use"]
