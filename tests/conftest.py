import pytest
import torch

from nbprof.capture import recorder, session
from nbprof.capture.hooks import wrapper


@pytest.fixture(autouse=True)
def strict_and_seeded(monkeypatch):
    """A fault of the profiler is a note for users, but must fail a test."""

    def fail(fault):
        raise fault

    def report(running, *args, finish=session.report):
        if running.log.fault:
            raise running.log.fault
        return finish(running, *args)

    monkeypatch.setattr(session, "_nothing_measured", fail)
    monkeypatch.setattr(session, "report", report)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def flush_always(monkeypatch):
    """Returns a function after which captures flush at every chance."""

    def switch_on():
        for name in ("FIRST_FLUSH_S", "MIN_FLUSH_S", "MAX_FLUSH_S"):
            monkeypatch.setattr(recorder, name, 0)

    return switch_on


@pytest.fixture
def native():
    if wrapper.native_class() is None:
        pytest.skip("the wrapper in C is not built")


@pytest.fixture(params=["c", "python"])
def each_wrapper(request, monkeypatch):
    if request.param == "c":
        request.getfixturevalue("native")
    else:
        monkeypatch.setattr(wrapper, "native_class", lambda: None)
