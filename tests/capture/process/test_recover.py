"""The partial profile of a process that is killed."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time

import psutil
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import nbprof
from nbprof import magic
from nbprof.capture.process import watcher
from nbprof.formats import journal, journal_folder
from tests.support.models import Does

CELL = """
import time, numpy as np, torch, nbprof
from torch import nn

class Greedy(nn.Module):
    def forward(self, x):
        kept.append(np.ones(2**21))
        if len(kept) == 12:
            time.sleep(0.5)
            print("stuck", flush=True)
            time.sleep(60)
        return x

model, kept = nn.Sequential(nn.Linear(4, 4), Greedy()), []
with nbprof.profile():
    while True:
        model(torch.ones(4))
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(
        journal_folder.platformdirs, "user_state_path", lambda name: tmp_path / name
    )
    return journal_folder.folder()


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(watcher, "PARTIAL_AFTER_S", 0)
    monkeypatch.setattr(watcher, "TICK_S", 0.005)


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def loading(capsys):
    magic.register(shell := InteractiveShell())
    magic.unregister(shell)
    return capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="the child's folder is moved as on Linux")
def test_after_a_real_kill(folder, capsys, tmp_path):
    with subprocess.Popen([sys.executable, "-c", CELL], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"stuck\n"
            wait_for(lambda: list(folder.glob("*.jsonl")))
            with pytest.raises(nbprof.ProfileError, match="no profile to recover"):
                nbprof.recover()
            assert not loading(capsys)
        finally:
            child.send_signal(signal.SIGKILL)
    (file,) = folder.glob("*.jsonl")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    file.write_bytes(file.read_bytes() + b"\n[12")  # As if the kill had come inside a write.

    (line,) = loading(capsys).splitlines()
    assert "killed in model.1" in line and "nbprof.recover()" in line and not loading(capsys)
    p = nbprof.recover()
    assert p.summary.failure.path == "model.1"
    assert p.df.path.tolist() == ["(cell)", "model", "model.0", "model.1"]
    assert 7 <= p.df.calls[3] <= 12 and p.df.cpu_self_ms.sum() == pytest.approx(p.summary.wall_ms)
    assert p.process_timeline.bytes.iloc[-1] - p.process_timeline.bytes[0] > 185 * 2**20
    assert "killed in model.1" in str(p) and p.plot("memory").data and p.widget()
    p.save(tmp_path / "killed.nbprof")
    assert nbprof.load(tmp_path / "killed.nbprof").summary == p.summary


def test_a_long_cell_has_a_file_until_it_ends(folder, at_once):
    model = Does(lambda _, x: wait_for(lambda: list(folder.glob("*.jsonl"))) or 1 / x)
    with nbprof.profile():
        model(1)
    assert not list(folder.iterdir())
    with pytest.raises(ZeroDivisionError), nbprof.profile():
        model(0)
    assert not list(folder.iterdir())


def test_a_short_cell_touches_no_disk(folder):
    with nbprof.profile():
        nn.Linear(4, 4)(torch.ones(4))
        time.sleep(0.15)
    assert not folder.exists()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_costs_the_cell_nothing(monkeypatch, folder, at_once, number):
    def refuse(path, flags):
        tries.append(path)
        raise OSError(number, os.strerror(number))

    tries = []
    monkeypatch.setattr(journal, "_privately", refuse)
    with nbprof.profile() as p:
        Does(lambda _: wait_for(lambda: tries))()
    assert p.df.calls[1] == 1 and p.summary.failure is None and not list(folder.iterdir())


def test_whose_files_count_and_which_are_cleared(folder):
    def leave(machine, pid, written):
        (path := folder / f"{machine}-{pid}-{int(written)}.jsonl").write_text("{")
        os.utime(path, (written, written))
        return path

    folder.mkdir(parents=True)
    here, now, born = journal_folder._machine(), time.time(), psutil.Process().create_time()
    live, elsewhere = leave(here, os.getpid(), now), leave("elsewhere", 2**22 + 1, now)
    same_number = leave(here, os.getpid(), born - 60)
    leave(here, 2**22 + 1, now - 8 * 24 * 3600)
    assert journal_folder.left_by_the_dead() == [same_number]
    assert set(folder.iterdir()) == {live, elsewhere, same_number}
    with pytest.raises(nbprof.ProfileError, match="no profile to recover"):
        nbprof.recover()  # The one file is damaged.
