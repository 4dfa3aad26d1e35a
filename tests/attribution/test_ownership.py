"""Backward across threads, on recordings with exact times."""

import pytest

from nbprof.attribution.recording import CALL, KERNEL, NODE, Recording, events
from nbprof.attribution.rows import RowTree
from nbprof.attribution.totals import Totals

MAIN, DEVICE = 0, 1


def charged(nodes, launches=(), reducer=None):
    """Rows 2, 3 and 4 made the nodes with their numbers, and the pass runs from 100 to 200."""
    tree = RowTree()
    for name in "abc":
        tree.add(tree.root, name, "Layer", "module")
    calls = [(MAIN, row, 10 * row, 10 * row + 5, row, row + 1, 0) for row in (2, 3, 4)]
    recording = Recording(0, 300, events(CALL, [*calls, (MAIN, 0, 100, 200, 5, 5, 1)]))
    recording.nodes = events(NODE, [(*node, MAIN) for node in nodes])
    recording.kernels = events(KERNEL, [(*launch, 250, 251, 0, 7, 0) for launch in launches])
    recording.names, recording.reducer = ["kernel"], reducer
    totals = Totals(tree)
    totals.add(recording)
    return [
        totals.sums.own(name, 5).take([0, 2, 3, 4]).tolist()
        for name in ("cpu_bwd_ms", "cuda_bwd_ms")
    ]


@pytest.mark.parametrize("thread", [MAIN, DEVICE])
@pytest.mark.parametrize(
    ("reducer", "host", "kernels"),
    [(None, [10 + 40, 20, 30, 0], [1, 1, 1, 0]), (4, [10, 20, 30, 40], [0, 1, 1, 1])],
)
def test_work_between_nodes_is_the_nodes_and_after_the_last_the_passs(
    thread, reducer, host, kernels
):
    nodes = [(thread, 110, 130, 3), (thread, 140, 160, 2)]
    launches = [(thread, 135), (thread, 150), (thread, 180)]
    assert charged(nodes, launches, reducer) == [host, kernels]


def test_a_thread_that_waits_for_anothers_node_is_not_charged_but_keeps_its_kernels():
    nodes = [(DEVICE, 100, 110, 4), (MAIN, 112, 180, 3), (DEVICE, 185, 200, 2)]
    assert charged(nodes, [(DEVICE, 115)]) == [[0, 15, 73, 12], [0, 0, 0, 1]]


def test_nodes_that_run_side_by_side_both_count():
    nodes = [(MAIN, 100, 200, 4), (DEVICE, 110, 120, 3), (DEVICE, 130, 150, 2)]
    assert charged(nodes)[0] == [0, 20, 10, 100]
