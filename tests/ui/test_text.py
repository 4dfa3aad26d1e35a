import math
import subprocess
import sys
from types import SimpleNamespace

import pytest

import nbprof
from nbprof.model import schema
from nbprof.model.summary import Failure
from nbprof.ui.text import COLUMNS, FITTING_ROWS, render
from tests.ui import samples
from tests.ui.lab import REPOSITORY


def line_of(text, name):
    return next(line for line in text.splitlines() if f"─ {name} " in line)


def test_the_tree_has_branch_lines_scaled_units_and_a_header():
    assert render(samples.decoder(), depth=2).splitlines() == [
        "80.0 ms  ·  peak 60.0 MiB  ·  CPU, 4 threads  ·  torch 2.5.0  ·  overhead about 2%",
        "Module         Class       Calls    Total     Self  Forward  Backward  CPU time █fwd ▒bwd",
        "(cell)                         1  80.0 ms  1.00 ms  43.0 ms   37.0 ms   100% █████▒▒▒▒▒",
        "├─ model       Decoder         1  64.0 ms        0  27.0 ms   37.0 ms    80% ███▒▒▒▒▒",
        "│  ├─ embed    Embedding       1  2.00 ms  2.00 ms  1.00 ms   1.00 ms   2.5%",
        "│  ├─ layers   ModuleList      0  50.0 ms        0  22.0 ms   28.0 ms    62% ███▒▒▒",
        "│  └─ head     Linear          1  12.0 ms  12.0 ms  4.00 ms   8.00 ms    15% █▒",
        "└─ AdamW.step  AdamW           1  15.0 ms  15.0 ms  15.0 ms         0    19% ██",
    ]


def test_a_gpu_profile_opens_on_cuda_with_the_busy_share():
    text = str(samples.decoder(gpu=True))
    assert "GPU busy 25%" in text
    assert "800 µs" in line_of(text, "head")


def test_a_routine_note_shows_only_in_the_view_that_it_explains():
    profile = samples.decoder(notes=["Threads overlapped."])
    assert "Note: Threads overlapped." in str(profile)
    assert samples.NO_GPU not in str(profile)
    assert samples.NO_GPU in render(profile, "cuda")


def test_the_memory_view_sets_the_peak_beside_its_usual_owners():
    text = render(samples.decoder(), "memory", depth=2)
    assert "Peak 60.0 MiB  ·  Parameters 8.00 MiB  ·  Gradients 8.00 MiB" in text
    assert "Optimizer state –  ·  Activations 30.0 MiB" in text
    assert "Peak   At peak      Held  Self at peak" in text
    assert "60.0 MiB  30.0 MiB  15.0 MiB      30.0 MiB" in line_of(text, "embed")


def test_running_out_of_memory_names_the_row_and_those_that_held_most():
    failure = Failure("OutOfMemoryError", "Tried 2 GiB.", "model.head", out_of_memory=True)
    assert (
        "out of memory in model.head. Tried 2 GiB. "
        "Held the most: model.embed (30.0 MiB), model.head (6.00 MiB), "
    ) in str(samples.decoder(failure=failure))


def test_findings_follow_the_tree():
    text = str(samples.decoder(waits=True))
    assert text.endswith("or `if tensor`. This saves up to 8.00 ms.")


def test_a_failing_rule_leaves_the_tree(monkeypatch):
    profile = samples.decoder()
    monkeypatch.setattr("nbprof.ui.view_model.find", lambda profile: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert "AdamW.step" in str(profile)


@pytest.mark.parametrize("column", schema.METRICS)
def test_any_column_can_be_missing(column):
    profile = samples.profile_of(samples.decoder_table(gpu=True).assign(**{column: math.nan}))
    for view in schema.VIEWS:
        text = render(profile, view)
        assert "AdamW.step" in text
        assert "nan" not in text


def test_a_missing_figure_is_not_zero():
    profile = samples.profile_of(samples.decoder_table().assign(cpu_self_ms=math.nan))
    assert line_of(str(profile), "head").split()[5:8] == ["12.0", "ms", "–"]


def test_a_large_table_shows_its_hottest_path_and_says_what_it_leaves_out():
    profile = samples.decoder(layers=80, slow=71)
    lines = str(profile).splitlines()
    assert len(lines) == FITTING_ROWS + 3
    assert lines[-1].startswith(f"{FITTING_ROWS} of 486 rows. to_text(depth=N)")
    assert "layers (26 of 80)" in lines[5]
    for name in ("embed", "71", "mlp", "fc", "head", "AdamW.step"):
        assert line_of(str(profile), name)
    assert len(render(profile, depth=99).splitlines()) == 488


@pytest.mark.parametrize("columns", [None, 72, 160])
@pytest.mark.parametrize("view", ["cpu", "memory"])
def test_the_text_fits_the_terminal(monkeypatch, columns, view):
    monkeypatch.setenv("COLUMNS", str(columns or 300))
    monkeypatch.setattr("sys.stdout", SimpleNamespace(isatty=lambda: bool(columns)))
    tree = samples.node("lora_A" * 6, "Linear", fwd=1, bwd=1, mib=1)
    for level in range(9):
        tree = samples.node(f"level{level}", "PeftModelForCausalLanguageModelling", tree, fwd=1)
    profile = samples.profile_of(samples.table(tree), ["Long. " * 40] if columns else [])
    for result in (profile, nbprof.compare(profile, profile)):
        lines = render(result, view).splitlines()
        table = [line for line in lines if columns or not line.startswith(("Note", "Finding"))]
        assert max(map(len, table)) <= (columns or COLUMNS)
    assert ("Class" in render(profile, view)) == (columns == 160)


def test_names_cannot_break_lines_or_steer_the_terminal():
    text = str(samples.hostile())
    assert "\x1b" not in text
    assert r"two\nlines\x1b[31m" in text


def test_a_comparison_shows_before_after_and_change():
    comparison = nbprof.compare(samples.decoder(), samples.decoder(slow=1, layers=5))
    text = render(comparison, depth=3)
    assert text.startswith("80.0 ms → 90.0 ms (+12%)")
    assert "20.0 ms  10.0 ms  -10.0 ms   -50%" in line_of(text, "2")
    assert line_of(text, "2").endswith("█████│")
    assert "–  10.0 ms  +10.0 ms" in line_of(text, "4")
    assert "added" in line_of(text, "4")


@pytest.mark.parametrize("options", [{"view": "gpu"}, {"depth": -1}, {"depth": 1.5}])
def test_a_bad_option_is_named(options):
    with pytest.raises(nbprof.ProfileError, match=f"{next(iter(options))} must be"):
        render(samples.decoder(), **options)


def test_text_needs_no_notebook_package_and_no_torch():
    code = (
        "import sys, nbprof; from tests.ui import samples\n"
        "str(nbprof.Profile(df=samples.decoder_table()))\n"
        "print({'torch', 'IPython', 'ipywidgets', 'anywidget', 'plotly'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True)
    assert output.strip() == "set()"
