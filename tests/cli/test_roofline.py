import nbprof
from nbprof.cli import main
from tests.support.shaped_trace import layers_with_shapes

LIMITS = ["--peak-flops", "1e12", "--bandwidth", "1e11"]


def test_a_trace_needs_limits_which_a_saved_file_then_keeps(tmp_path, capsys):
    trace, saved = str(layers_with_shapes().write(tmp_path)), str(tmp_path / "p.nbprof")
    assert main(["show", trace, "--roofline"]) == 2
    assert "--peak-flops and --bandwidth" in capsys.readouterr().err
    assert main(["show", trace, *LIMITS, "-o", saved]) == 0
    assert main(["show", saved, "--roofline", "--depth", "1", "--markdown"]) == 0
    shown = capsys.readouterr().out
    assert "| Net | 4.40 ms |" in shown and "Net.Linear" not in shown
    assert "Bound by compute: Do less arithmetic" in shown


def test_a_script_is_recorded_with_operators(tmp_path, capsys):
    script, saved = tmp_path / "train.py", tmp_path / "p.nbprof"
    script.write_text("import torch\nmodel = torch.nn.Linear(8, 8)\nmodel(torch.ones(2, 8))")
    assert main(["--roofline", *LIMITS, "-o", str(saved), str(script)]) == 0
    assert "416 B" in capsys.readouterr().out
    assert nbprof.load(saved).roofline().attrs["limits"]["cpu float32"] == 1e12


def test_a_script_without_operators_still_leaves_its_profile(tmp_path, capsys):
    script, saved = tmp_path / "train.py", tmp_path / "p.nbprof"
    script.write_text("pass")
    assert main(["--roofline", "-o", str(saved), str(script)]) == 2
    assert "no operators" in capsys.readouterr().err and saved.exists()
