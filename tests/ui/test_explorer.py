import pandas as pd
import pytest

import nbprof
from nbprof.model.summary import Failure
from tests.ui import samples

ipywidgets = pytest.importorskip("ipywidgets")
InteractiveShell = pytest.importorskip("IPython").InteractiveShell


@pytest.fixture(autouse=True)
def close_widgets():
    yield
    ipywidgets.Widget.close_all()


def test_it_is_a_widget_that_opens_on_cuda_only_when_there_are_cuda_times():
    assert isinstance(samples.decoder().widget(), ipywidgets.DOMWidget)
    assert samples.decoder().widget().view == "cpu"
    assert samples.decoder(gpu=True).widget().view == "cuda"
    assert samples.decoder(gpu=True).widget(view="memory").view == "memory"


def test_it_opens_along_the_hottest_path():
    shown = samples.decoder().widget().df.path.tolist()
    assert "model.layers.2.mlp.fc" in shown
    assert "model.layers.2.attn.proj" not in shown
    assert "model.layers.1.mlp" not in shown


def test_a_depth_opens_that_many_levels():
    profile = samples.decoder()
    expected = profile.df[profile.df.depth <= 2].reset_index(drop=True)
    pd.testing.assert_frame_equal(profile.widget(depth=2).df, expected)


def test_the_selected_row_and_the_one_that_failed_are_on_screen():
    widget = samples.decoder(failure=Failure("ValueError", "", "model.layers.3.mlp.act")).widget()
    widget.selected = "model.layers.0.attn.proj"
    assert {"model.layers.3.mlp.act", widget.selected} <= set(widget.df.path)


@pytest.mark.parametrize(("trait", "value"), [("view", "gpu"), ("selected", "no.row"), ("rank", 7)])
def test_a_bad_value_is_refused_by_name(trait, value):
    widget = samples.two_ranks().widget()
    with pytest.raises(nbprof.ProfileError, match=str(value)):
        setattr(widget, trait, value)
    assert getattr(widget, trait) != value


def test_the_number_of_widgets_does_not_grow_with_the_model():
    made = []
    ipywidgets.Widget.on_widget_constructed(made.append)
    try:
        samples.wide(2000).widget()
    finally:
        ipywidgets.Widget.on_widget_constructed(None)
    assert len(made) == 2


def test_terminal_ipython_shows_the_text_tree(capsys):
    profile = samples.decoder()
    shell = InteractiveShell.instance()
    try:
        shell.user_ns["p"] = profile
        shell.run_cell("display(p)")
    finally:
        InteractiveShell.clear_instance()
    assert capsys.readouterr().out == f"{profile}\n"


def test_with_steps_chosen_the_rows_on_screen_have_those_steps_figures():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with nbprof.profile() as profile:
        for _ in range(3):
            net(torch.ones(2))
    widget = profile.widget()
    for by_class, key, names in ((False, "path", ["net.0", "net"]), (True, "type", ["Linear"])):
        whole = profile.by_type() if by_class else profile.df
        rows = [whole[key].tolist().index(name) for name in names]
        screen = {"rank": None, "byClass": by_class, "steps": [1, 2], "rows": rows}
        widget._handle_custom_msg({"onScreen": screen}, [])
        assert widget.df[key].tolist() == names
        assert set(widget.df.calls) == {2}
