import gc
import logging
import signal
import sys

import pytest
import torch

from nbprof.capture import clock, preemption, schedule
from nbprof.capture.backend.native import build
from tests.support.models import FakeClock

SIMULATED = sys.modules.get("tests.support.simulated_gpu")


def pytest_runtest_setup(item):
    elsewhere = "test_simulated_gpu.py runs it in a process of its own"
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(f"needs a GPU; {elsewhere}")
    if item.get_closest_marker("simulated_gpu") and not SIMULATED:
        pytest.skip(f"needs the simulated GPU; {elsewhere}")
    if item.get_closest_marker("gpu") or item.get_closest_marker("simulated_gpu"):
        gc.collect()  # Otherwise an earlier test's garbage could lower the GPU's level in this one.


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell's background job ignores SIGINT, and so would the processes that tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def recorder_is_built():
    """Otherwise the first test to profile would wait for it, and find a line on that in stderr."""
    build.finished_library()


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """Kernels that tests kill must leave the user no partial profile, nor announce the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def swallowed_faults():
    """A fault of the profiler is a note for users, but fails any test that does not clear this."""
    faults, logger, handler = [], logging.getLogger("nbprof"), logging.Handler()
    handler.emit = lambda record: faults.append(handler.format(record))
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield faults
    logger.removeHandler(handler)
    if faults:
        pytest.fail(faults[0], pytrace=False)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def gpu():
    """The simulated device, in use and with no fault staged."""
    torch.cuda.init()
    SIMULATED.gpu.drain()
    SIMULATED.gpu.reset()
    yield SIMULATED.gpu
    SIMULATED.gpu.peer_has_sent.set()
    SIMULATED.gpu.reset()


@pytest.fixture
def kineto(monkeypatch):
    """Has Kineto record everything, as it does without a compiler."""
    monkeypatch.setenv("NBPROF_NATIVE", "0")


@pytest.fixture(params=["native", "kineto"])
def either_recorder(request, monkeypatch):
    monkeypatch.setenv("NBPROF_NATIVE", str(int(request.param == "native")))


@pytest.fixture
def fake_clock(monkeypatch):
    """Stands in for nbprof's clock. Kineto keeps its own, so backward needs real time."""
    monkeypatch.setattr(clock, "now", fake := FakeClock())
    monkeypatch.setattr(preemption, "_waited_ns", fake.waited_ns)
    return fake


@pytest.fixture
def flush_always(monkeypatch):
    """Returns a function after which captures flush at every chance."""

    def switch_on():
        for name in ("FIRST_FLUSH_S", "MIN_FLUSH_S", "MAX_FLUSH_S"):
            monkeypatch.setattr(schedule, name, 0)

    return switch_on
