import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import nbprof
from nbprof.cli import main
from tests.support.checks import assert_adds_up, rows
from tests.support.synthetic import NET, make_profile, noisy_runs

ROOT = Path(__file__).parents[2]
SCRIPT = """
import os, pickle, sys, torch
import neighbour

class Net(torch.nn.Sequential):
    pass

if __name__ == "__main__":
    model = pickle.loads(pickle.dumps(Net(torch.nn.Linear(4, 4), torch.nn.ReLU())))
    model(torch.ones(2, 4))
    print("arguments:", sys.argv, os.path.basename(__file__))
    os.chdir(os.path.dirname(__file__))
"""


@pytest.fixture
def run(tmp_path):
    """Profiles SCRIPT, with `ending` as its last line, in a process of its own."""

    def run(ending, *words):
        (tmp_path / "src").mkdir()
        (tmp_path / "src" / "neighbour.py").touch()
        (tmp_path / "src" / "train.py").write_text(SCRIPT + ending)
        command = [sys.executable, "-m", "nbprof", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command that starts no script, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def cli(words):
        try:
            code = main(words.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return cli


def test_a_script_runs_as_main_with_its_own_arguments(run, tmp_path):
    outputs = ["-o", "run.nbprof", "--csv", "run.csv", "--html", "run.html"]
    done = run("sys.exit(0)", *outputs, "src/train.py", "--", "-o", "x", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("arguments:") == 1
    assert "arguments: ['src/train.py', '--', '-o', 'x', '--help'] train.py" in done.stdout
    assert "Linear" in done.stdout

    profile = nbprof.load(tmp_path / "run.nbprof")
    assert_adds_up(profile)
    assert profile.df.path.tolist() == ["(cell)", "model", "model.0", "model.1"]
    assert profile.summary.failure is None
    assert pd.read_csv(tmp_path / "run.csv").path.tolist() == profile.df.path.tolist()
    assert "ReLU" in (tmp_path / "run.html").read_text(encoding="utf-8")


def test_a_script_records_the_steps_and_lines_asked_for(run, tmp_path):
    ending = "for _ in range(5):\n    model(torch.ones(2, 4))"
    done = run(ending, "--steps", "1::2", "--lines", "-o", "run.nbprof", "src/train.py")
    profile = nbprof.load(tmp_path / "run.nbprof")
    assert (done.returncode, done.stderr) == (0, "") and "steps 1, 3 and 5 of 6" in done.stdout
    assert rows(profile).calls["model"] == 3
    assert "model(torch.ones(2, 4))" in set(profile.lines.source)


def test_the_exit_code_is_kept(run, tmp_path):
    done = run("sys.exit(7)", "--quiet", "-o", "run.nbprof", "src/train.py")
    assert done.returncode == 7 and "Linear" not in done.stdout
    assert rows(nbprof.load(tmp_path / "run.nbprof")).calls["model.0"] == 1


def test_an_error_shows_the_scripts_traceback_and_keeps_the_profile(run, tmp_path):
    done = run("model(torch.ones(2, 5))", "--markdown", "-o", "run.nbprof", "src/train.py")
    assert done.returncode == 1 and "| model.0 | Linear |" in done.stdout
    assert done.stderr.splitlines()[1].endswith('train.py", line 13, in <module>')
    assert nbprof.load(tmp_path / "run.nbprof").summary.failure.path == "model.0"


def test_ctrl_c_in_the_profilers_own_work_ends_in_the_script(run):
    stop = "from tests.support.interrupts import stop_in; stop_in('open_range')"
    ending = f"sys.path.append({str(ROOT)!r}); {stop}\nwith torch.profiler.record_function('a'): 1"
    done = run(ending, "src/train.py")
    frames = [line for line in done.stderr.splitlines() if line.startswith("  File")]
    assert done.returncode == 130 and "Partial profile: interrupted" in done.stdout
    assert len(frames) == 1 and frames[0].endswith('train.py", line 14, in <module>')


def test_a_script_that_does_not_compile_fails_as_in_python(run):
    done = run("def (", "src/train.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "SyntaxError" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a script"),
        ("absent.py", "Cannot run absent.py"),
        ("--bogus train.py", "unrecognized arguments: --bogus"),
        ("--csv nowhere/a.csv train.py", "the folder nowhere does not exist"),
        ("-o nowhere/a.nbprof train.py", "the folder nowhere does not exist"),
        ("-o train.py train.py", "would overwrite the script"),
        ("--csv weights.pt train.py", "would overwrite the code or weights in weights.pt"),
        ("-o weights.pt train.py", "would overwrite the code or weights in weights.pt"),
        ("-o out --html ./out train.py", "Two outputs would be written to"),
        ("-o run_{size}.nbprof train.py", "{size} in run_{size}.nbprof was not filled in"),
        ("show a --html {name}.html", "{name} in {name}.html was not filled in"),
        ("show absent.nbprof", "Cannot read absent.nbprof"),
        ("show a --csv a", "would overwrite the input"),
        ("--steps -3: train.py", "with no negative part"),
        ("show a --steps 1-3", "a slice such as 100:110"),
        ("show a --steps 3", "nbprof: a: "),
        ("compare a", "required: after"),
        ("compare a a --fail-over 10", "not a percentage such as 10%"),
    ],
)
def test_a_fault_is_one_line_and_exit_code_2(cli, tmp_path, words, cause):
    (tmp_path / "weights.pt").touch()
    make_profile(NET).save("a")
    code, out, err = cli(words)
    assert (code, out) == (2, "")
    assert cause in err and err.count("\n") == 1


def test_show_prints_or_converts(cli):
    original = make_profile(NET)
    original.save("a.nbprof")
    assert cli("show a.nbprof") == (0, f"{original}\n", "")
    assert "stem" not in cli("show a.nbprof --depth 1")[1]
    assert cli("show a.nbprof --csv a.csv") == cli("show a.csv -o b.nbprof") == (0, "", "")
    pd.testing.assert_frame_equal(nbprof.load("b.nbprof").df, original.df)


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("base slow --fail-over 10%", 1),
        ("base slow --fail-over 50%", 0),
        ("base slow", 0),
        ("slow base --fail-over 10%", 0),
        ("base again --fail-over 0%", 0),
    ],
)
def test_compare_fails_only_on_a_regression_over_the_limit(cli, words, code):
    noisy_runs(NET, 0).save("base")
    noisy_runs(NET, 1, speed=1.03).save("again")
    noisy_runs(NET | {"net/stem": 24.0}, 2).save("slow")
    exit_code, out, err = cli(f"compare {words} --csv change.csv")
    assert exit_code == code and ("regression" in err) == bool(code)
    assert "net" in out and "status" in pd.read_csv("change.csv")


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("--fail-peak 5%", 1, "more CPU peak memory"),
        ("--fail-peak 100%", 0, ""),
        ("--fail-calls 0", 1, "net.stem (5 → 8)"),
        ("--fail-over 0% --fail-calls 60%", 0, ""),
        ("--fail-flops 0%", 2, "--ops"),
    ],
)
def test_compare_has_a_limit_for_each_exact_figure(cli, words, code, cause):
    for name, n in (("base", 5), ("new", 8)):
        columns = {"calls": {"net/stem": n}, "cpu_peak_bytes": {"": n, "net": n}}
        make_profile(NET, columns=columns).save(name)
    exit_code, _, err = cli(f"compare base new {words}")
    assert exit_code == code and cause in err and bool(err) == bool(code)


def test_show_and_compare_take_a_part(cli):
    model = torch.nn.ReLU()
    with nbprof.profile() as profile:
        for name in ["prefill"] + ["decode"] * 4:
            with torch.profiler.record_function(name):
                model(torch.ones(1))
    profile.save("a")
    for words, calls in [
        ("--steps 3", 1),
        ("--steps 0,3", 2),
        ("--steps 2:", 3),
        ("--section decode", 4),
        ("--section decode --steps :3", 2),
    ]:
        assert cli(f"show a {words} -o part")[0] == cli(f"compare a a {words} --csv c.csv")[0] == 0
        assert rows(nbprof.load("part")).calls["model"] == calls
        change = pd.read_csv("c.csv").set_index("path").loc["model"]
        assert change.calls_before == change.calls_after == calls
    code, _, err = cli("show a --section gone")
    assert code == 2 and "decode" in err


def test_markdown_takes_the_place_of_the_tree(cli):
    profile = make_profile(NET)
    profile.save("a")
    assert cli("show --markdown a --csv a.csv") == (0, f"{profile.to_markdown()}\n", "")
    assert cli("compare a a --markdown")[1] == f"{nbprof.compare('a', 'a').to_markdown()}\n"


def test_a_slower_model_fails_a_single_run_that_is_mostly_start_up(cli):
    make_profile(NET, root_ms=2000).save("base")
    make_profile(NET | {"net/stem": 64.0}, root_ms=2000).save("slow")
    code, _, err = cli("compare base slow --fail-over 10%")
    assert code == 1 and err.startswith("nbprof: regression: net takes 100% more CPU time")


def test_a_run_that_crashed_early_does_not_pass_as_faster(cli):
    make_profile(NET).save("base")
    make_profile({"net": 1.0}, failure=nbprof.model.summary.Failure("ValueError", "")).save("crash")
    code, _, err = cli("compare base crash --fail-over 10%")
    assert code == 2 and "ended in ValueError" in err


def test_a_script_that_leaves_stdout_at_a_closed_log_keeps_its_exit_code_and_its_tree(run):
    done = run("with open('log.txt', 'w') as sys.stdout: print('logged')", "src/train.py")
    assert (done.returncode, done.stderr) == (0, "") and "Linear" in done.stdout
