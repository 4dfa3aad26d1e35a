import pytest
import torch

import nbprof
from nbprof.formats.store import save
from tests.support.changes import stack, train_step


@pytest.fixture(scope="module")
def profile():
    return train_step(stack([8]), torch.ones(2, 16))


@pytest.mark.parametrize(
    ("frame", "column", "value", "message"),
    [
        ("blocks", "device", "cuda", "measured device"),
        ("blocks", "path", "nowhere", "a row that its table lacks"),
        ("blocks", "bytes", float("nan"), "missing or out of range"),
        ("blocks", "end_ms", -1.0, "missing or out of range"),
        ("step_calls", "backward_end_ms", float("nan"), "missing or out of range"),
        ("step_calls", "path", "(cell)", "no module"),
    ],
)
def test_a_damaged_step_is_named(profile, tmp_path, frame, column, value, message):
    data = profile._data()
    data._frames[frame] = getattr(data, frame).assign(**{column: value})
    save(data, tmp_path / "p.nbprof")
    with pytest.raises(nbprof.ProfileError, match=f"is damaged: .*{message}"):
        nbprof.load(tmp_path / "p.nbprof")
