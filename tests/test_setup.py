"""scripts/setup, on a copy of the project whose Pythons are stand-ins that install nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("bash", "cmp", "cp", "dirname", "mkdir", "mktemp", "mv", "sed", "touch")

#: The script's own test of the version runs in a real Python, which is told to give this version.
PYTHON = """#!/usr/bin/env bash
case "$1 $2" in
"-c "*) exec '{real}' -S -c "import sys; sys.version_info = {version}; $2" ;;
"-m venv") mkdir -p "$3/{programs}" && cp "$0" "$3/{programs}/python" && touch "$3/pyvenv.cfg" ;;
"-m pip") [ "$3" != install ] || echo "{version} ${{@: -1}}" >>installs ;;
*) exit 2 ;;
esac
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins need POSIX")


class Machine:
    def __init__(self, folder):
        self.path, self.project = folder / "path", folder / "my project"
        self.venv = self.project / ".venv"
        self.path.mkdir()
        for tool in TOOLS:
            (self.path / tool).symlink_to(shutil.which(tool))
        shutil.copytree(ROOT / "scripts", self.project / "scripts")
        shutil.copy(ROOT / "pyproject.toml", self.project)

    def install(self, name, version, programs="bin"):
        script = self.path / name
        script.write_text(PYTHON.format(real=sys.executable, version=version, programs=programs))
        script.chmod(0o755)
        return script

    def setup(self, *words, **variables):
        env = {"PATH": str(self.path), **variables}
        command = [self.project / "scripts" / "setup", *words]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def installs(self):
        return (self.project / "installs").read_text().splitlines()

    def make_old_environment(self):
        subprocess.run([self.install("old", (3, 9, 18)), "-m", "venv", self.venv], check=True)
        shutil.copy(self.project / "pyproject.toml", self.venv / ".installed-base")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_each_extra_is_installed_once(machine):
    machine.install("python3", (3, 10, 0))
    for words in ([], [], ["dev"], ["dev"]):
        assert machine.setup(*words).stdout == f"{machine.venv}/bin\n"
    assert machine.installs() == ["(3, 10, 0) .", "(3, 10, 0) .[dev]"]


@pytest.mark.parametrize("name", ["python", "py"])
def test_git_bash_has_other_names_for_python_and_its_programs(machine, name):
    shortcut = machine.install("python3", None)
    shortcut.write_text("#!/usr/bin/env bash\necho 'Python was not found'; exit 49")
    machine.install(name, (3, 12, 1), programs="Scripts")
    for _ in range(2):
        assert machine.setup().stdout == f"{machine.venv}/Scripts\n"
    assert machine.installs() == ["(3, 12, 1) ."]


@pytest.mark.parametrize("variables", [{}, {"PYTHON": "python3"}, {"PYTHON": "missing"}])
def test_an_old_python_is_refused_before_anything_is_made(machine, variables):
    machine.install("python3", (3, 9, 18))
    done = machine.setup(**variables)
    assert done.returncode == 1 and "Python 3.10 or later" in done.stderr
    assert not machine.venv.exists()


def test_an_old_environment_is_put_aside_and_not_reused(machine):
    machine.make_old_environment()
    (machine.venv / "mine").touch()
    assert machine.setup().returncode == 1 and (machine.venv / "mine").exists()

    done = machine.setup(PYTHON=str(machine.install("new", (3, 13, 0))))
    assert done.returncode == 0 and machine.installs() == ["(3, 13, 0) ."]
    (kept,) = machine.project.glob(".venv.old.*/.venv/mine")
    assert str(kept.parents[1]) in done.stderr


def test_an_old_python_that_is_no_virtual_environment_is_left_alone(machine):
    machine.make_old_environment()
    (machine.venv / "pyvenv.cfg").unlink()
    machine.install("python3", (3, 13, 0))
    done = machine.setup()
    assert done.returncode == 1 and "NBPROF_VENV" in done.stderr
    assert "(3, 9, 18)" in (machine.venv / "bin" / "python").read_text()
