"""The widget in the classic notebook, which draws ipywidgets 7 and has none of JupyterLab's markup.

It is one of Colab's packages, so scripts/test-colab runs this.
"""

import pytest

from tests.ui import lab
from tests.ui.screen import chart, download, press, row

pytestmark = pytest.mark.browser
pytest.importorskip("nbclassic")
expect = pytest.importorskip("playwright.sync_api").expect

SOURCES = (
    "%load_ext nbprof\nimport torch\nnet = torch.nn.Sequential(torch.nn.Linear(64, 64))",
    "%%modprof -o p\nnet(torch.ones(8, 64)).sum().backward()",
    "w = p.widget()\nw",
    "w.close()",
    "w",
)


@pytest.fixture
def page(browser, tmp_path):
    with lab.jupyter_lab(tmp_path, "nbclassic") as server:
        server.create("classic.ipynb", SOURCES)
        page, _ = lab.new_page(browser, server.origin)
        page.set_default_timeout(lab.TIMEOUT_MS)
        page.goto(f"{server.origin}/notebooks/classic.ipynb?token={server.token}")
        page.wait_for_function("window.Jupyter?.notebook?.kernel?.widget_manager")
        yield page
        page.context.close()


def run(page, index):
    page.evaluate("index => Jupyter.notebook.execute_cells([index])", index)
    cell = page.locator(".code_cell").nth(index)
    expect(cell.locator(".input_prompt")).to_contain_text(f"[{index + 1}]", timeout=lab.TIMEOUT_MS)
    return cell


def assert_only(cell, shown, hidden):
    expect(cell.locator(shown)).to_be_visible()
    expect(cell.locator(hidden)).to_be_hidden()


def test_the_explorer_is_the_only_tree_until_it_closes_and_again_once_it_is_shown(page):
    run(page, 0)
    cell = run(page, 1)
    assert_only(cell, ".nbprof-live", ".nbprof-static")
    press(cell, "Memory")
    cell.get_by_role("tab", name="Icicle").click()
    assert "net.0" in chart(cell, "CPU memory")[0]["ids"]
    assert "net.0" in download(page, cell)

    first = run(page, 2)
    assert_only(first, ".nbprof-live", ".nbprof-static")
    row(first, "net.0").click()
    run(page, 3)
    second = run(page, 4)
    assert_only(second, ".nbprof-live", ".nbprof-static")
    assert_only(first, ".nbprof-static", ".nbprof-live")
    expect(row(second, "net.0")).to_have_attribute("aria-selected", "true")
