"""The interface to a kind of device, and the float32 setting that the benchmark borrows."""

import subprocess
import sys
import threading

import pytest
import torch

import nbprof
from nbprof.capture.backend import accelerators
from nbprof.capture.backend.accelerators.base import Accelerator, AllocatorStatistics, Properties
from nbprof.capture.threads import Threads
from tests.support.checks import assert_adds_up
from tests.support.models import Does


class Plain(Accelerator):
    """A kind with only the methods that have no default."""

    type = "plain"

    def __init__(self):
        self.log = []

    def is_available(self):
        return True

    def indexes_in_use(self):
        return [1]

    def synchronize(self, index):
        self.log.append(index)

    def properties(self, index):
        return Properties("Plain device", 2**30)

    def allocator_statistics(self, index):
        return AllocatorStatistics()

    def seconds(self, index, action):
        return 1.0


def test_a_new_kind_of_device_is_waited_for_and_named(monkeypatch):
    monkeypatch.setattr(accelerators, "ACCELERATORS", (*accelerators.ACCELERATORS, kind := Plain()))
    model = Does(lambda self: kind.log.append("work"))
    with nbprof.profile() as p:
        model()
    assert_adds_up(p)
    assert kind.log == [1, "work", 1]
    assert p.env["devices"][-1] == {
        "device": "plain:1",
        "name": "Plain device",
        "memory_bytes": 2**30,
    }


SETTINGS = """
import torch
from nbprof.capture.backend.accelerators import precision

matmul = torch.backends.cuda.matmul

def state():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "refused"
    return older, matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

def check(expected):
    before = state()
    assert precision.current() == expected, before
    for other in ("highest", "high", "medium"):
        with precision.applied(other):
            assert precision.current() == other, (before, other)
        assert state() == before, (before, other, state())

check("highest")
torch.backends.fp32_precision = "tf32"
check("high")
torch.backends.fp32_precision = "ieee"
check("highest")
matmul.fp32_precision = "tf32"
check("high")
matmul.allow_tf32 = False
check("highest")
matmul.allow_tf32 = True
check("high")
torch.set_float32_matmul_precision("medium")
check("medium")
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older torch has only one setting")
def test_the_float32_setting_is_read_and_put_back_however_it_was_made():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_handle_names_the_thread_that_held_it_at_the_time(monkeypatch):
    threads, readings = Threads(), iter([0, 100, 200])
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter_ns", lambda: next(readings))
        threads.claim(fresh=True)
        patch.setattr(threading, "get_ident", lambda: 0x7F00_FFFF_FFFE)
        first, second = threads.claim(fresh=True), threads.claim(fresh=True)
    times = torch.tensor([50, 199, 200, 900]).numpy()
    for name in (0xFFFF_FFFE, -2, 2):
        assert threads.at(name, times).tolist() == [first, first, second, second]
    assert first != second
