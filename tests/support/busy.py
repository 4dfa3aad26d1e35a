"""Other processes that keep the cores busy."""

import subprocess
import sys
from contextlib import contextmanager

# It ends with its parent, and after ten minutes at the latest.
SPIN = """
import os, time
parent, end = os.getppid(), time.monotonic() + 600
while os.getppid() == parent and time.monotonic() < end:
    sum(range(10**5))
"""


@contextmanager
def spinning(count):
    spinners = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
