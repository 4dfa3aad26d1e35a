"""A trace with shapes and exact times, and the limits that it is judged by."""

from tests.support.traces import Builder

PEAK, BANDWIDTH = 1e12, 1e11


def layers_with_shapes(on_gpu=False, scale=1):
    """A product at half of `PEAK`, a ReLU at 80% of `BANDWIDTH`, a tiny layer and a view."""
    trace, start, side = Builder(), 0, 1000 * scale
    trace.module("Net_0", 0, 4400 * scale)
    for module, op, shapes, length in (
        ("Linear_0", "mm", [[side, 1000], [1000, 1000]], 4000 * scale),
        ("ReLU_0", "relu", [[side, 1000]], 100 * scale),
        ("Tiny_0", "neg", [[4]], 2),
        ("Flatten_0", "view", [[side, 1000]], 2),
    ):
        trace.module(module, start, length)
        args = {"Input Dims": shapes, "Input type": ["float"] * len(shapes)}
        trace.span("cpu_op", f"aten::{op}", start, length, **args)
        if on_gpu and op != "view":
            trace.kernel(start, start + 10, length)
        start += length
    return trace
