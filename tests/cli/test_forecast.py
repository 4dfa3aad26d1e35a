import torch

from nbprof.cli import main
from tests.support.changes import stack, train_step


def test_a_stored_profile_answers_as_in_python(tmp_path, capsys):
    p, file = train_step(stack(), torch.ones(1000, 16)), str(tmp_path / "p.nbprof")
    p.save(file)
    two = ["--checkpoint", "model.layers.0", "--checkpoint", "model.layers.1"]
    for words, answer in (
        ([*two, "--batch", "2"], p.forecast(two[1::2], 2)),
        (["--fit", "5MiB"], p.fit(5 * 2**20)),
        ([], p.fit()),
    ):
        assert main(["forecast", file, *words]) == 0
        assert capsys.readouterr().out == f"{answer}\n"
    for words, message in ((["--batch", "0"], "factor above 0"), (["--fit", "x"], "not a size")):
        assert main(["forecast", file, *words]) == 2
        assert message in capsys.readouterr().err
