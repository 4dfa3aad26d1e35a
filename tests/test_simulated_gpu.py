"""Runs every test that needs a GPU on the simulated one, which takes a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
MARKED = re.compile(r"pytest\.mark\.(simulated_)?gpu\b")


NEEDS_SIMULATOR = pytest.mark.skipif(
    not (sys.platform == "linux" and shutil.which("g++") and torch.version.cuda)
    or torch.__version__ < "2.11",
    reason="the simulated GPU needs Linux, g++ and a CUDA build of torch 2.11 or later",
)


@NEEDS_SIMULATOR
def test_the_gpu_tests_pass_on_the_simulated_gpu():
    files = [path for path in ROOT.glob("tests/**/test_*.py") if MARKED.search(path.read_text())]
    run("-m", "gpu or simulated_gpu", *sorted(files))


@NEEDS_SIMULATOR
def test_the_other_devices_tests_pass_where_it_does_not_pass_for_cuda():
    run("tests/capture/test_other_devices.py", SIMULATE_WITHOUT_CUDA="1")


def run(*arguments, **variables):
    options = ["-p", "tests.support.simulated_gpu", "-q", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
