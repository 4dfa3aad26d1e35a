"""`%%modprof` in a real kernel and in terminal IPython."""

import re
import subprocess
import sys

import pandas as pd
import pytest

from tests.magic.conftest import TIMEOUT_S

WIDGET = "application/vnd.jupyter.widget-view+json"


def test_the_cell_runs_once_as_a_plain_cell_and_shows_a_tree(kernel):
    cell = kernel.run(
        "%%modprof\n"
        "count = globals().get('count', 0) + 1\n"
        "built = nn.Sequential(nn.Tanh())\n"
        "here = %pwd\n"
        "!echo shell {count}\n"
        "y = built(model(x))\n"
        "[count * n for n in y.shape]"
    )
    assert (cell.status, cell.values, cell.stream("stderr")) == ("ok", ["[2, 8]"], "")
    assert cell.stream("stdout").strip() == "shell 1"
    assert kernel.value("(count, _, here)") == (1, [2, 8], str(kernel.folder))
    assert kernel.paths() == ["model", "model.0", "model.1", "built", "built.0"]
    assert "Linear" in cell.shown and any(WIDGET in bundle for bundle in cell.bundles)


@pytest.mark.parametrize(
    ("setting", "body"),
    [
        ("last_expr", "1\n2"),
        ("last_expr", "2;  # silenced"),
        ("last_expr", "2  # not silenced;"),
        ("last_expr", "'#';\n\n# a remark"),
        ("last_expr", "1; ';'"),
        ("last_expr", "await asyncio.sleep(0, 3);"),
        ("last_expr", "# only a comment"),
        ("last_expr", "  3 + 4"),
        ("last_expr", "n = 1\nglobal n\nn"),
        ("last_expr", "%%time\n5"),
        ("all", "1\n2"),
        ("last_expr_or_assign", "z = 6"),
    ],
)
def test_it_shows_the_values_that_a_plain_cell_shows(kernel, setting, body):
    kernel.run(f"get_ipython().ast_node_interactivity = {setting!r}")
    plain, profiled = kernel.run(body), kernel.run(f"%%modprof --quiet\n{body}")
    kernel.run("get_ipython().ast_node_interactivity = 'last_expr'")
    assert (profiled.status, profiled.values) == ("ok", plain.values)
    assert kernel.paths() == []


def test_top_level_await_works(kernel):
    cell = kernel.run("%%modprof -o p\nawait asyncio.sleep(0)\nmodel(x)\nawait asyncio.sleep(0, 9)")
    assert (cell.status, cell.values) == ("ok", ["9"])
    assert kernel.paths("p") == ["model", "model.0", "model.1"]


def test_options_reach_the_profile_and_the_file(kernel):
    kernel.run("nets, name = {'a': other}, 'my run'")
    cell = kernel.run(
        "%%modprof -o p nets['a'] --csv '{name}.csv' --ops --no-memory --quiet  # a remark\n"
        "y = other(model(x))"
    )
    assert not cell.of("display_data", "stream", "error")
    assert kernel.paths("p") == ["nets['a']"]
    table = pd.read_csv(kernel.folder / "my run.csv")
    assert table.flops[1] == 2 * 2 * 8 * 8 and table.cpu_alloc_bytes.isna().all()
    assert kernel.value("'_modprof' in globals()") is False


@pytest.mark.parametrize(
    ("options", "recorded"),
    [("--steps 2:4", [2, 3]), ("--steps ::4 --repeat 2", [0, 4]), ("--steps={x.ndim}", [2])],
)
def test_only_the_steps_asked_for_are_recorded_down_to_their_lines(kernel, options, recorded):
    kernel.run("optimizer = torch.optim.SGD(model.parameters())")
    loop = "for _ in range(6):\n    model(x).sum().backward()\n    optimizer.step()"
    assert kernel.run(f"%%modprof --lines --static {options}\n{loop}").stream("stderr") == ""
    full = kernel.value("_modprof.steps.forward_ms.notna().tolist()")
    assert full == [step in recorded for step in range(6)]
    assert kernel.value("int(rows(_modprof).calls['model'])") == len(recorded)
    assert kernel.value("_modprof.lines.query('line == 3').source.tolist()") == [
        "model(x).sum().backward()"
    ]


def test_variables_are_filled_into_each_word(kernel):
    kernel.run("rate, n, path, flags = 0.001, 1, 'a b.csv', '--ops --quiet'")
    against = """--against "{'k': 1}['k']" --warmup 0"""
    kernel.run("%%modprof $flags --csv {path}  # {unknown}\nmodel(x);")
    kernel.run(f"%%modprof {against} --repeat {{n + 1}} --csv {{{{{{rate:.0e}}}}}}.csv\nmodel(x);")
    assert pd.read_csv(kernel.folder / "a b.csv").flops[1] > 0
    assert (kernel.folder / "{1e-03}.csv").exists()
    assert kernel.value("_modprof.after.summary.runs") == 2


def test_display_options_reach_the_tree(kernel):
    cell = kernel.run("%%modprof --static --view memory --depth 1\nmodel(x);")
    assert not any(WIDGET in bundle for bundle in cell.bundles)
    assert "Sequential" in cell.shown and "Linear" not in cell.shown and "Peak" in cell.shown


@pytest.mark.parametrize(
    "named", [lambda id: {"cellId": id}, lambda id: {"colab": {"cell_id": id}}]
)
def test_an_edited_cell_closes_its_earlier_explorer_and_showing_that_reopens_it(kernel, named):
    kernel.run("%%modprof -o p --quiet\nmodel(x);")
    for cell, name in (("one", "old"), ("two", "beside"), ("one", "new")):
        kernel.run_with(named(cell), f"{name} = p.widget()")
    assert kernel.value("[w.comm is None for w in (old, beside, new)]") == [True, False, False]

    cell = kernel.run("old")
    static, widget = cell.bundles
    (state,) = [part["data"]["state"] for part in cell.of("comm_open") if "_esm" in str(part)]
    assert widget[WIDGET]["model_id"] == kernel.value("old.model_id")
    assert state["_pair"] in static["text/html"]


@pytest.mark.parametrize("first", ["model(x)", "await asyncio.sleep(0, model(x))"])
def test_an_error_fails_the_cell_at_its_line_and_keeps_the_profile(kernel, first):
    cell = kernel.run(f"%%modprof\n\n{first}\nkept = 1\nother(torch.ones(3))\nlost = 1")
    assert cell.status == "error"
    # IPython 7 names a cell by its temporary file.
    place = r"(Cell In\[\d+\], line 5|ipykernel_\d+/\d+\.py in .*)"
    assert re.search(rf"{place}\n(.*\n)*?-+> 5 other\(torch", cell.traceback), cell.traceback
    assert "nbprof/magic" not in cell.traceback and "During handling" not in cell.traceback
    assert "Linear" in cell.shown
    assert kernel.value("(kept, 'lost' in dir(), _modprof.summary.failure.path)") == (
        1,
        False,
        "other",
    )


def test_the_users_exception_passes_unchanged(kernel):
    cell = kernel.run("%%modprof --quiet\nnext(iter([]))")
    assert cell.of("error")[0]["ename"] == "StopIteration"


def test_a_syntax_error_reads_as_in_a_plain_cell(kernel):
    cell = kernel.run("%%modprof\nran = 1\nmodel(x")
    assert cell.status == "error" and "line 3" in cell.traceback
    plain = kernel.run("ran = 1\nmodel(x")
    assert cell.of("error")[0]["ename"] == plain.of("error")[0]["ename"]
    assert "Traceback" not in cell.traceback


def test_a_long_cell_shows_a_live_line_and_survives_an_interrupt(kernel):
    cell = kernel.run(
        "%%modprof\nwhile True:\n    model(x)\n    time.sleep(0.01)", interrupt_on="hottest"
    )
    assert cell.status == "error" and "KeyboardInterrupt" in cell.traceback
    assert re.search(r"\d+ s elapsed · \d+ steps · hottest: model", cell.shown)
    assert cell.of("update_display_data")[-1]["data"] == {"text/plain": ""}
    assert kernel.value("int(rows(_modprof).calls['model'])") > 1
    assert kernel.run("%%modprof --quiet\nother(x);").status == "ok"
    assert kernel.paths() == ["other"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--bogus", "unrecognized arguments: --bogus"),
        ("--view gpu", "invalid choice"),
        ("--repeat 0", "not a whole number of 1 or more"),
        ("--steps -5:", "with no negative part"),
        ("--steps 9:3", "9:3 names no step"),
        ("--depth", "expected one argument"),
        ("-o 1st", "not a variable name"),
        ("model -o model", "would overwrite the model"),
        ("absent", "unknown model absent"),
        ("model.absent", "unknown model model.absent"),
        ("x", "x is a Tensor, not a torch.nn.Module"),
        ("--csv nowhere/a.csv", "the folder nowhere does not exist"),
        ("--baseline absent", "unknown baseline absent"),
        ("--baseline absent.nbprof", "Cannot read absent.nbprof"),
        ("--baseline x", "not a Profile"),
        ("--baseline gone.csv", "Cannot read gone.csv"),
        ("--baseline model.json.gz", "Cannot read model.json.gz"),
        ("--baseline 2024-runs/base", "Cannot read 2024-runs/base"),
        ("--baseline 'gone (1)'", "Cannot read gone (1)"),
        ("--baseline model.gone", "unknown baseline model.gone"),
        ("--baseline run_{typo}.csv", "name 'typo' is not defined"),
        ('--csv "b_{x.ndim}_{typo}.csv"', "name 'typo' is not defined"),
        ("--csv=b_{id}.csv", "name 'id' is not defined"),
        ("--csv $typo", "name 'typo' is not defined"),
        ("--csv b_{x.csv", "cannot fill in b_{x.csv"),
        ("--repeat {typo}", "name 'typo' is not defined"),
    ],
)
def test_a_bad_line_is_a_one_line_error_before_the_cell_runs(kernel, line, cause):
    cell = kernel.run(f"%%modprof {line}\nran = True")
    message = cell.stream("stderr")
    assert cell.status == "error" and not cell.of("error")
    assert message.startswith("UsageError") and cause in message and message.count("\n") == 1
    assert kernel.value("'ran' in dir()") is False


def test_a_running_profiler_is_a_one_line_error(kernel):
    kernel.run("outer = nbprof.profile(); outer.start()")
    cell = kernel.run("%%modprof\nran = True")
    kernel.run("outer.stop()")
    assert cell.status == "error" and "already" in cell.stream("stderr")
    assert kernel.value("'ran' in dir()") is False


def test_a_cell_without_modules_says_so(kernel):
    assert "no module ran" in kernel.run("%%modprof\n1 + 1").shown.lower()


def test_a_csv_that_cannot_be_written_costs_nothing_else(kernel):
    (kernel.folder / "gone").mkdir()
    cell = kernel.run("%%modprof --csv gone/a.csv\nimport os; os.rmdir('gone'); model(x)\n7")
    assert (cell.status, cell.values) == ("ok", ["7"])
    assert "could not write the CSV" in cell.stream("stderr") and "Linear" in cell.shown


def test_repeats_show_progress_and_compare_with_a_baseline(kernel):
    kernel.run("seen = []")
    cell = kernel.run("%%modprof -o base --warmup 2 --repeat 5\nseen.append(model(x))\nlen(seen)")
    assert cell.values == ["7"] and "run 5 of 5" in cell.shown
    assert kernel.value("(base.summary.runs, rows(base).calls.tolist()[1:])") == (5, [1, 1, 1])

    kernel.run("model[1].register_forward_hook(lambda *_: time.sleep(0.1))")
    cell = kernel.run("%%modprof --baseline base --repeat 5\nmodel(x);")
    assert re.search("ReLU.*slower", cell.shown)
    assert kernel.value("type(_modprof).__name__") == "Profile"


def test_an_error_in_a_later_run_keeps_the_mean_of_the_earlier_ones(kernel):
    kernel.run("left = [x, x]")
    assert kernel.run("%%modprof --repeat 4\nmodel(left.pop())").status == "error"
    notes, failure = kernel.value("(_modprof.notes, _modprof.summary.failure.type)")
    assert notes[0].startswith("Only 2 of 4 runs") and failure == "IndexError"


@pytest.mark.parametrize("code", ["%%modprof?", "%%modprof --help", "%%modprof x -h\nran = True"])
def test_the_help_explains_every_option(kernel, code):
    if code.endswith("?"):
        reply = kernel.client.execute(code, reply=True, timeout=TIMEOUT_S)
        text = reply["content"]["payload"][0]["data"]["text/plain"]
    else:
        cell = kernel.run(code)
        text = cell.stream("stdout")
        assert cell.status == "ok" and not kernel.value("'ran' in dir()")
    flags = "MODEL -o --csv --view --depth --ops --no-memory --lines --steps --warmup --repeat"
    for flag in [*flags.split(), "--baseline", "--static", "--quiet"]:
        assert re.search(rf"^ +{flag}\b.*\s+\w+ \w+", text, re.MULTILINE), flag


def test_unloading_leaves_the_shell_as_it_was(kernel):
    count = "len(get_ipython().input_transformers_cleanup)"
    loaded = kernel.value(count)
    kernel.run("%reload_ext nbprof")
    assert kernel.value(count) == loaded
    kernel.run("%unload_ext nbprof")
    assert kernel.value(count) == loaded - 1
    assert "not found" in kernel.run("%%modprof\n1").stream("stderr")


def test_terminal_ipython_prints_the_text_tree(tmp_path):
    typed = (
        "%load_ext nbprof\nimport torch\nnet = torch.nn.Sequential(torch.nn.Linear(2, 2))\n"
        "%%modprof\nnet(torch.ones(2)).shape\n\n\nexit\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"],
        input=typed,
        capture_output=True,
        encoding="utf-8",
        timeout=TIMEOUT_S,
    )
    assert re.search(r"└─+ ?0 +Linear", done.stdout), done.stdout
    assert "torch.Size([2])" in done.stdout and done.stderr == ""


def test_a_name_that_is_not_unicode_is_spelled_out(kernel):
    kernel.run("%%modprof --quiet\nmodel(x)")
    cell = kernel.run("_modprof.notes.append('odd \\ud800 name'); _modprof")
    assert cell.status == "ok" and not cell.stream("stderr")
    assert any("odd \\ud800 name" in bundle.get("text/html", "") for bundle in cell.bundles)
