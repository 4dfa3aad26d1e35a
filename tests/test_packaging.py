"""A built wheel holds all that nbprof needs and works away from the checkout, compiler or not."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
JOB = """
import nbprof, torch
model = torch.nn.Linear(2, 2)
with nbprof.profile() as p:
    model(torch.ones(2))
    print(type(vars(torch.nn.Module)["_compiled_call_impl"]).__name__)
assert p.df.calls.tolist() == [1, 1]
widget = p.widget()
assert "treegrid" in widget._esm
p.to_html("page.html")
print(nbprof.__file__)
"""


def can_compile():
    compiler = (sysconfig.get_config_var("CC") or "none").split()[0]
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return headers and shutil.which(compiler) and not sysconfig.get_config_var("Py_GIL_DISABLED")


def python(code, folder, **variables):
    command, env = [sys.executable, "-c", code], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("compiler", [True, False])
def test_the_wheel_runs_the_main_job(compiler, tmp_path):
    if compiler and not can_compile():
        pytest.skip("needs a C compiler and Python's headers")
    clone, site = tmp_path / "clone", tmp_path / "site"
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / "nbprof", clone / "nbprof", ignore=built)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    python(BUILD, clone, **({} if compiler else {"CC": "no-such-compiler"}))
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        packed = set(wheel.namelist())
    needed = [path for path in clone.glob("nbprof/**/*.*") if path.suffix not in (".c", ".pyc")]
    assert {path.relative_to(clone).as_posix() for path in needed} <= packed

    wrapper, origin = python(JOB, tmp_path, PYTHONPATH=str(site)).splitlines()
    assert origin.startswith(str(site))
    assert wrapper == ("Wrapper" if compiler else "function")
    assert "treegrid" in (tmp_path / "page.html").read_text(encoding="utf-8")
