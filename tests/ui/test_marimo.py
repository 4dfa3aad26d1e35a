"""The explorer in real marimo, which draws each widget in a shadow root."""

import pytest

from tests.ui import lab, samples
from tests.ui.screen import cells, chart, download, selected

pytestmark = pytest.mark.browser
pytest.importorskip("marimo")
expect = pytest.importorskip("playwright.sync_api").expect

NOTEBOOK = """
import marimo

app = marimo.App(width="full")

@app.cell
def _():
    import nbprof
    from tests.ui import samples
    p = samples.decoder()
    p

@app.cell
def _(nbprof, p):
    nbprof.compare(p, p)

@app.cell
def _(p):
    p.widget(view="memory")
"""


@pytest.fixture
def session(browser, tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    port = lab.free_port()
    arguments = ["marimo", "run", "notebook.py", "--headless", "--no-token", f"--port={port}"]
    variables = {
        "PYTHONPATH": str(lab.REPOSITORY),
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_STATE_HOME": str(tmp_path),
    }
    with lab.serving(arguments, port, tmp_path, variables):
        origin = f"http://127.0.0.1:{port}"
        page, problems = lab.new_page(browser, origin)
        page.set_default_timeout(lab.TIMEOUT_MS)
        page.goto(origin)
        yield page, problems
        page.context.close()


def test_a_profile_a_comparison_and_a_widget_each_show_the_explorer(session):
    page, problems = session
    explorers = page.locator(".nbprof-live")
    expect(explorers).to_have_count(3, timeout=lab.TIMEOUT_MS)
    profile, comparison, widget = explorers.all()
    assert cells(comparison, "model.head")["Before"] == "12.0 ms"
    assert cells(widget, "model.embed")["Held"] == "15.0 MiB"
    assert download(page, profile) == samples.decoder().to_csv()

    profile.get_by_role("tab", name="Icicle").click()
    chart(profile, "CPU time")
    profile.locator(".slice", has_text="head").click()
    expect(selected(profile)).to_have_attribute("data-path", "model.head")
    assert problems == []
