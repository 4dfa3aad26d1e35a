"""Ctrl-C in `profile` and `measure` is never lost, and ends in the user's code."""

import gc
import signal
import sys
import traceback

import pytest
import torch
from torch import nn

import nbprof
from tests.support.interrupts import stop_in

exact_frames = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="Python 3.10 puts back the frame of nbprof's with block"
)


def functions_of(error):
    """The traceback's functions, but for torch's."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame.name for frame in frames if "/torch/" not in frame.filename]


@exact_frames
@pytest.mark.parametrize("function", ["before_call", "report"])
def test_an_interrupt_in_a_profiled_block_shows_only_the_users_frames(function):
    def block():
        with nbprof.profile():
            stop_in(function)
            nn.ReLU()(torch.ones(1))

    with pytest.raises(KeyboardInterrupt) as raised:
        block()
    assert functions_of(raised.value)[1:] == ["block"]


@exact_frames
def test_an_interrupt_in_a_measured_function_ends_there():
    def work():
        stop_in("before_call")
        nn.ReLU()(torch.ones(1))

    with pytest.raises(KeyboardInterrupt) as raised:
        nbprof.measure(work, progress=False)
    assert functions_of(raised.value)[1:] == ["measure", "work"]


def test_an_interrupt_during_the_collection_between_runs_is_not_lost(monkeypatch):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(gc, "collect", lambda _: Garbage() and None)
    with pytest.raises(KeyboardInterrupt):
        nbprof.measure(lambda: None, progress=False)
