"""The explorer's two outputs on a bare page, laid out as front ends other than JupyterLab do."""

import pytest
from IPython import InteractiveShell
from IPython.utils.capture import capture_output

from nbprof.ui import explorer, fallback
from tests.ui import lab, samples

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

HOST = """shadow => {
  const output = () => {
    const box = document.body.appendChild(document.createElement("section"));
    const root = shadow ? box.attachShadow({ mode: "open" }) : box;
    return root.appendChild(document.createElement("div"));
  };
  window.addHtml = (html) => { output().innerHTML = html };
  window.views = [];
  window.addWidget = async (state) => {
    state._payload = new DataView(new Uint8Array(state._payload).buffer);
    const url = URL.createObjectURL(new Blob([state._esm], { type: "text/javascript" }));
    const model = { get: (name) => state[name], set() {}, on() {}, send() {} };
    views.push(await (await import(url)).default.render({ model, el: output() }));
  };
}"""


@pytest.fixture
def outputs_of(monkeypatch):
    """Displays a new explorer, and gives its static HTML and its widget's state."""
    for module in (explorer, fallback):
        monkeypatch.setattr(module, "in_kernel", lambda: True)

    def show(result):
        widget = result.widget()
        with capture_output() as captured:
            widget._ipython_display_()
        state = widget.get_state()
        widget.close()
        return captured.outputs[0].data["text/html"], state | {"_payload": [*state["_payload"]]}

    InteractiveShell.instance()
    yield show
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("shadow", [False, True])
def test_a_static_tree_shows_only_while_its_own_explorer_does_not(browser, outputs_of, shadow):
    page, problems = lab.new_page(browser, "about:")
    page.evaluate(HOST, shadow)
    (html, state), (other_html, _) = outputs_of(samples.decoder()), outputs_of(samples.decoder())
    own, other, late = (page.locator(".nbprof-static").nth(index) for index in range(3))
    for markup in (html, other_html):
        page.evaluate("html => addHtml(html)", markup)
    expect(own).to_be_visible()

    # A widget can be shown twice, and a front end can draw it before the output above it.
    for _ in range(2):
        page.evaluate("state => addWidget(state)", state)
    page.evaluate("html => addHtml(html)", html)
    expect(page.get_by_role("treegrid")).to_have_count(2)
    expect(own).to_have_css("display", "none")
    expect(late).to_have_css("display", "none")
    expect(other).to_be_visible()

    page.evaluate("views.pop()()")
    expect(own).to_be_hidden()
    page.evaluate("views.pop()()")
    expect(own).to_be_visible()
    page.context.close()
    assert problems == []
