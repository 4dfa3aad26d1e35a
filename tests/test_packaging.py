"""A built wheel holds all that the explorer needs, and works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
JOB = """
import nbprof, torch
model = torch.nn.Linear(2, 2)
with nbprof.profile() as p:
    model(torch.ones(2))
widget = p.widget()
assert "treegrid" in widget._esm
p.to_html("page.html")
print(nbprof.__file__)
"""


def test_the_wheel_runs_the_main_job(tmp_path, monkeypatch):
    build = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    sources = [
        p for p in (ROOT / "nbprof").rglob("*") if p.suffix in (".py", ".js", ".css", ".html")
    ]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= packed

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", JOB], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    assert "treegrid" in (tmp_path / "page.html").read_text(encoding="utf-8")
