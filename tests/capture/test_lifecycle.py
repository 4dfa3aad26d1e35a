"""However a capture is abandoned, torch is restored, its figures stay and the next one works."""

import _thread
import ctypes
import operator
import pkgutil
import signal
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import nbprof
from tests.support.checks import assert_adds_up, torch_state
from tests.support.models import calls, mlp, noted

X = torch.ones(2, 8)


@pytest.fixture
def model():
    model = mlp()
    before = torch_state(model)
    yield model
    with nbprof.profile() as p:
        model(X).sum().backward()
    assert (p.df.cpu_bwd_ms > 0).all() and p.df.cpu_peak_bytes[0] > 0
    assert torch_state(model) == before


def is_recording():
    return torch.nn.Module._compiled_call_impl is not None or torch.autograd._profiler_enabled()


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def raise_from_outside():
    thread = ctypes.c_ulong(threading.get_ident())
    return partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, ctypes.py_object(TimeoutError)
    )


@pytest.mark.parametrize(
    ("arrive", "error"),
    [(lambda: _thread.interrupt_main, KeyboardInterrupt), (raise_from_outside, TimeoutError)],
)
def test_an_exception_that_arrives_during_the_blocks_last_operator(model, arrive, error):
    if threading.current_thread() is not threading.main_thread() and error is KeyboardInterrupt:
        pytest.skip("signals reach the main thread only")
    # An operator in C, after which Python does not look for signals, as it does after a call.
    operand = type("Operand", (), {"__neg__": staticmethod(arrive())})()
    with pytest.raises(error), nbprof.profile() as p:
        model(X)
        -operand  # noqa: B018
    assert not is_recording()
    assert_adds_up(p)
    assert calls(p)["model"] == 1 and noted(p, "interrupted as it ended")


def test_a_capture_that_is_dropped_stops(model):
    capture = nbprof.profile()
    p = capture.__enter__()
    model(X)
    del capture
    assert not is_recording()
    assert calls(p)["model"] == 1 and noted(p, "never stopped")


@pytest.mark.parametrize("chance", ["call", "profile"])
def test_one_dropped_on_another_thread_stops_at_the_next_chance(model, chance):
    held = [nbprof.profile()]
    p = held[0].__enter__()
    model(X)
    on_a_thread(held.clear)
    if chance == "call":
        model(X)
    else:
        with nbprof.profile():
            pass
    assert not is_recording() and calls(p)["model"] == 1


def test_one_whose_thread_has_ended_makes_way(model):
    capture = nbprof.profile()
    on_a_thread(lambda: (capture.start(), model(X)))
    with nbprof.profile():
        pass
    assert not is_recording()
    assert calls(capture.profile)["model"] == 1 and noted(capture.profile, "thread that was")


def test_a_generator_that_is_dropped_in_its_block(model):
    def steps():
        with nbprof.profile() as p:
            yield p, model(X)

    p, _ = next(steps())
    assert not is_recording() and calls(p)["model"] == 1


def test_looking_at_the_exit_method_stops_nothing(model):
    capture = nbprof.profile()
    assert callable(capture.__exit__)
    with ExitStack() as stack:
        p = stack.enter_context(capture)
        assert callable(operator.attrgetter("__exit__")(capture))
        model(X)
    assert calls(p)["model"] == 1 and not noted(p, "interrupted")


@pytest.mark.parametrize(
    "place",
    [
        "events.source.EventSource.start",
        "modules.models.Models.row_for",
        "modules.shapes._collect",
        "events.source.EventSource.fill",
    ],
)
def test_a_time_limit_that_runs_out_in_nbprofs_code_reaches_the_user(model, place, monkeypatch):
    def out_of_time(*_):
        raise TimeoutError

    def alarmed(*args, **options):
        patch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return pkgutil.resolve_name(f"nbprof.capture.{place}")(*args, **options)

    previous = signal.signal(signal.SIGUSR1, out_of_time)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(f"nbprof.capture.{place}", alarmed)
        with nbprof.profile():
            model(input=X)
    assert signal.signal(signal.SIGUSR1, previous) is out_of_time and not is_recording()


def test_an_exception_at_the_end_of_torchprofs_block_stops_its_capture(model):
    operand = type("Operand", (), {"__neg__": staticmethod(raise_from_outside())})()
    with pytest.raises(TimeoutError), nbprof.torchprof.Profile(model) as kept:
        model(X)
        -operand  # noqa: B018
    assert kept.entered and not is_recording()
