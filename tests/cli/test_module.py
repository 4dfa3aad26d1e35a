"""`nbprof -m package.module`."""

import subprocess
import sys

import pytest

import nbprof
from nbprof.cli import parsers

TRAIN = """
import pickle, sys
from torch import nn, ones
from . import WIDTH

class Net(nn.Linear):
    pass

model = Net(WIDTH, 1)
model(ones(2, WIDTH))
pickle.dumps(model)
print(__name__, __package__, __spec__.name, sys.argv[0] == __file__, sys.argv[1:], sys.path[0])
sys.exit(3)
"""


def run(folder, *words):
    command = [sys.executable, "-m", "nbprof", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


def test_a_package_runs_as_under_python(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__init__.py").write_text("WIDTH = 4")
    (tmp_path / "job" / "__main__.py").write_text(TRAIN)
    done = run(tmp_path, "--quiet", "-o", "run.nbprof", "-m", "job", "--ops", "--", "-m")

    assert done.returncode == 3, done.stderr
    assert done.stdout == f"__main__ job job.__main__ True ['--ops', '--', '-m'] {tmp_path}\n"
    table = nbprof.load(tmp_path / "run.nbprof").df.set_index("path")
    assert table.calls["model"] == 1 and table.flops.isna().all()


def test_a_module_that_is_not_there_leaves_no_profile(tmp_path):
    done = run(tmp_path, "-o", "run.nbprof", "-m", "absent")
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert "No module named absent" in done.stderr


def test_the_option_after_a_script_is_the_scripts():
    options = parsers.parse_run(["train.py", "-m", "fast"])
    assert (options.module, options.script, options.arguments) == (None, "train.py", ["-m", "fast"])


@pytest.mark.parametrize("words", [["-m"], ["-m", "--ops", "job"]])
def test_it_needs_a_name(words, capsys):
    with pytest.raises(SystemExit):
        parsers.parse_run(words)
    assert "needs a module's name" in capsys.readouterr().err
