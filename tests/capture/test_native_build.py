"""Building the native recorder. A script plays the compiler, which would take half a minute."""

import shutil
import subprocess
import sys

import pytest
import torch

import nbprof
from nbprof.capture.backend.native import build

BUILT = build.finished_library()
pytestmark = pytest.mark.skipif(not BUILT, reason="needs a C++ compiler")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets an empty cache and a compiler whose output, `$out`, this shell code makes."""

    def use(code):
        script = tmp_path / "the compiler"
        script.write_text(f'#!/bin/sh\nfor out; do :; done\necho >> "$0.runs"\n{code}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", f"'{script}'")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        return lambda: len((tmp_path / "the compiler.runs").read_text())

    return use


def recorder():
    with nbprof.profile() as p:
        torch.ones(4)
    assert p.df.cpu_alloc_bytes[0] == 16
    return p.env["recorder"]


def test_processes_share_one_build_and_a_profile_says_that_it_waits(compiler, capsys):
    runs = compiler(f'cp "{BUILT}" "$out"')
    code = "from nbprof.capture.backend.native import build; assert build.finished_library()"
    other = subprocess.Popen([sys.executable, "-c", code])
    assert recorder() == "native" and other.wait() == 0 and runs() == 1
    assert "compiling its recorder" in capsys.readouterr().err
    assert build.library_path().parent.stat().st_mode & 0o077 == 0


def test_a_library_that_crashes_is_never_loaded_or_built_again(compiler):
    crash = "__attribute__((constructor)) void crash() { __builtin_trap(); }"
    runs = compiler(f"echo '{crash}' | {shutil.which('c++')} -shared -xc++ - -o \"$out\"")
    assert recorder() == "kineto" and not build.library_path().exists()
    assert "died with" in build.library_path().with_suffix(".log").read_text()
    build._builders.pop(build.library_path())
    assert recorder() == "kineto" and runs() == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CXX", "no-such-compiler"), ("NBPROF_NATIVE", "0"), ("XDG_CACHE_HOME", f"{__file__}/x")],
)
def test_kineto_records_where_nothing_can_be_built(compiler, monkeypatch, capsys, variable, value):
    compiler("exit 1")
    monkeypatch.setenv(variable, value)
    assert recorder() == "kineto" and not capsys.readouterr().err


def test_loading_the_extension_starts_the_build_and_does_not_wait(compiler):
    from IPython.core.interactiveshell import InteractiveShell

    compiler("exit 1")
    shell = InteractiveShell.instance()
    nbprof.load_ipython_extension(shell)
    nbprof.unload_ipython_extension(shell)
    builder = build._builders[build.library_path()]
    assert builder.poll() is None
    builder.kill()
    builder.wait()
