"""A pytest plugin that leaves out the slow tests, for `scripts/test --quick`.

It tells most of them by what they use, so that a new test needs no mark.
"""

import inspect
import re
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
#: Files and folders whose helpers compile, build, or start another Python.
SLOW_PATHS = (
    "capture/compiled",
    "capture/pipeline",
    "capture/test_native_build.py",
    "cli",
    "selfcheck",
    "test_packaging.py",
    "test_simulated_gpu.py",
)
#: Those that take over ten seconds in many small tests.
SLOW_PATHS += (
    "capture/dry",
    "capture/process",
    "comparison/test_compare.py",
    "comparison/test_gate.py",
    "formats/test_released.py",
    "formats/test_store.py",
    "test_result.py",
)
#: A file that loads a large or optional package as it is collected.
SLOW_IMPORT = re.compile(
    r"^(import|from) (lightning|timm|torchvision|transformers)\b|^(\w+ = )?pytest\.importorskip\(",
    re.MULTILINE,
)
SLOW_CODE = re.compile(r"\b(subprocess\.|torch\.compile\(|importorskip\()")
SLOW_FIXTURES = {"browser", "kernel"}


def pytest_ignore_collect(collection_path):
    if collection_path in (TESTS / path for path in SLOW_PATHS):
        return True
    if collection_path.match("test_*.py") and SLOW_IMPORT.search(
        collection_path.read_text("utf-8")
    ):
        return True
    return None


def is_slow(item):
    return (
        item.get_closest_marker("hypothesis")
        or SLOW_FIXTURES.intersection(item.fixturenames)
        or SLOW_CODE.search(inspect.getsource(item.function))
    )


def pytest_collection_modifyitems(config, items):
    slow = set(filter(is_slow, items))
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]
