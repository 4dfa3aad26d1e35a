"""A built wheel is pure Python, holds all that nbprof needs and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
JOB = """
import nbprof, torch
model = torch.nn.Linear(2, 2)
with nbprof.profile() as p:
    model(torch.ones(2))
assert p.df.calls.tolist() == [1, 1]
widget = p.widget()
assert "treegrid" in widget._esm
p.to_html("page.html")
print(nbprof.__file__)
"""


def python(code, folder, **variables):
    command, env = [sys.executable, "-c", code], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_is_pure_and_runs_the_main_job(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    ignored = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / "nbprof", clone / "nbprof", ignore=ignored)
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, clone)
    python(BUILD, clone, CC="no-such-compiler")
    (built,) = clone.glob("dist/*.whl")
    assert built.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(built) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = [path for path in clone.glob("nbprof/**/*.*") if not path.name.endswith(".d.ts")]
    assert packed == {
        path.relative_to(clone).as_posix() for path in sources if path.suffix != ".pyc"
    }

    assert python(JOB, tmp_path, PYTHONPATH=str(site)).startswith(str(site))
    assert "treegrid" in (tmp_path / "page.html").read_text(encoding="utf-8")
