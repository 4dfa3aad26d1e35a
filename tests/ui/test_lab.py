"""The widget in real JupyterLab and Notebook 7, and what a saved notebook shows without it."""

import base64
import gzip
import json
import time
from contextlib import ExitStack
from functools import cache

import pytest

from tests.ui import lab, samples
from tests.ui.screen import cells, chart, choose, download, paths, press, row, selected, sort_by

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
nbconvert = pytest.importorskip("nbconvert")

SET_UP = "from tests.ui import samples\nfrom nbprof.ui.display import show\np = samples.decoder()"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
COUNT_WIDGETS = "len(__import__('ipywidgets').Widget.get_manager_state()['state'])"


in_both = pytest.mark.parametrize("app", ["jupyterlab", "notebook"])


@pytest.fixture(scope="module")
def servers(browser, tmp_path_factory):
    """Starts each app when a test first needs it."""
    with ExitStack() as running:
        yield cache(
            lambda app: running.enter_context(lab.jupyter_lab(tmp_path_factory.mktemp(app), app))
        )


@pytest.fixture
def app():
    return "jupyterlab"


@pytest.fixture
def server(servers, app):
    if app == "notebook":
        pytest.importorskip("notebook", "7")
    return servers(app)


@pytest.fixture
def session(browser, server):
    page, problems = lab.new_page(browser, server.origin)
    yield page, problems
    page.context.close()
    server.stop_kernels()


def start(server, page, name, *sources):
    server.create(name, sources)
    return server.open(page, name)


def eventually(notebook, expression, expected):
    """The browser and the kernel tell each other of a change a moment after it."""
    deadline = time.monotonic() + 20
    while (value := notebook.evaluate(expression)) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert value == expected


@in_both
def test_the_magic_shows_a_tree_to_expand_switch_and_export(server, session):
    page, problems = session
    notebook = start(
        server,
        page,
        "magic.ipynb",
        "%load_ext nbprof\nimport torch\nfrom torch import nn\n"
        "net = nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Linear(64, 2))",
        "%%modprof --depth 2\nnet(torch.ones(8, 64)).sum().backward()",
    )
    notebook.run(0)
    cell = notebook.run(1)
    expect(cell).to_contain_text("By class")
    row(cell, "net.0").get_by_role("button", name="Expand").click()
    assert paths(cell) == notebook.evaluate("_modprof.df.path.tolist()")
    expect(cell.locator(".nbprof-static")).to_be_hidden()
    press(cell, "CUDA")
    if not notebook.evaluate("torch.cuda.is_available()"):
        reason = notebook.evaluate("_modprof.summary.missing['cuda']")
        expect(cell.get_by_role("status").first).to_have_text(reason)
    press(cell, "Memory")
    assert cells(cell, "net.0.1")["Held"] == "2.00 KiB"
    press(cell, "CPU")
    assert cells(cell, "net.0.1")["Calls"] == "1"
    assert download(page, cell) == notebook.evaluate("_modprof.to_csv()")
    assert problems == []


@in_both
def test_python_and_the_screen_follow_each_other(server, session):
    page, problems = session
    notebook = start(
        server,
        page,
        "traits.ipynb",
        f"{SET_UP}\nw = p.widget()\nw",
        "r = samples.two_ranks().widget()\nr",
    )
    cell = notebook.run(0)
    press(cell, "Memory")
    row(cell, "model.head").click()
    eventually(notebook, "[w.view, w.selected]", ["memory", "model.head"])

    notebook.evaluate("0", "w.view = 'cpu'; w.selected = 'model.layers.0.attn.proj'")
    expect(selected(cell)).to_have_attribute("data-path", "model.layers.0.attn.proj")
    expect(cell.get_by_role("button", name="CPU")).to_have_attribute("aria-pressed", "true")

    # These keys are JupyterLab's own for moving between cells and adding them.
    selected(cell).click()
    for key in ("ArrowUp", "a", "b"):
        page.keyboard.press(key)
    eventually(notebook, "w.selected", "model.layers.0.attn")
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(2)

    sort_by(cell, "Total")
    cell.get_by_role("searchbox").fill("linear")
    eventually(notebook, "w.df.path.tolist()", paths(cell))
    cell.get_by_role("searchbox").fill("")
    press(cell, "By class")
    eventually(notebook, "w.df.equals(p.by_type())", True)
    press(cell, "By class")

    for tab, title in (("Icicle", "CPU time of"), ("Timeline", "Timeline"), ("Peak", "memory")):
        cell.get_by_role("tab", name=tab).click()
        assert chart(cell, title)

    ranks = notebook.run(1)
    choose(ranks, "Rank", "Rank 1")
    eventually(notebook, "[r.rank, r.df.cpu_ms[0]]", [1, 90])
    notebook.evaluate("0", "r.rank = 0")
    expect(row(ranks, "(cell)")).to_contain_text("70.0 ms")
    assert problems == []


def test_a_widget_that_was_slow_to_start_still_hears_the_kernel(server, session):
    page, problems = session
    source = (
        f"{SET_UP}\nw, heard = p.widget(), []\nw.on_msg(lambda _, keys, __: heard.extend(keys))\n"
        "display(w)\nw.selected = 'model.head'"
    )
    notebook = start(server, page, "slow.ipynb", source)
    # anywidget's limit passes at once, as it does after 2 s on a busy machine.
    page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 0) }")
    cell = notebook.run(0)
    expect(selected(cell)).to_have_attribute("data-path", "model.head")
    notebook.evaluate("0", "w.view = 'memory'")
    cell.get_by_role("tab", name="Icicle").click()
    assert chart(cell, "CPU memory")
    assert "resend" in notebook.evaluate("heard")
    assert all("Failed to initialize model" in problem for problem in problems)


def test_reruns_pile_nothing_up_and_a_saved_notebook_shows_a_static_tree(server, session):
    page, problems = session
    sources = (SET_UP, "show(p); print('The next output')", "w = samples.hostile().widget()", "w")
    notebook = start(server, page, "saved.ipynb", *sources)
    for index in (0, *[1] * 20, 2, 3, 3):
        notebook.run(index)
    for index in (1, 3):
        notebook.cell(index).get_by_role("tab", name="Icicle").click()
        chart(notebook.cell(index), "CPU time")
    assert notebook.evaluate(COUNT_WIDGETS) == 4
    notebook.command("docmanager:save")
    file = server.folder / "saved.ipynb"
    saved = json.loads(file.read_text())
    assert len(saved["metadata"]["widgets"][WIDGET_STATE]["state"]) == 4
    assert file.stat().st_size < 400_000
    assert problems == []

    # Widget state is not saved by default.
    del saved["metadata"]["widgets"]
    page.goto("about:blank")
    server.stop_kernels()
    file.write_text(json.dumps(saved))
    reopened = server.open(page, "saved.ipynb")
    assert_static(reopened.page)
    trust(reopened)
    assert_static(page)

    html = server.folder / "saved.html"
    html.write_text(nbconvert.HTMLExporter().from_filename(str(file))[0], encoding="utf-8")
    converted, _ = lab.new_page(page.context.browser, html.as_uri())
    converted.goto(html.as_uri())
    assert_static(converted)
    converted.context.close()


def test_a_copy_keeps_its_static_tree_beside_the_live_original(server, session):
    page, _ = session
    notebook = start(server, page, "original.ipynb", f"{SET_UP}\np")
    expect(notebook.run(0).get_by_role("treegrid")).to_be_visible()
    notebook.command("docmanager:save")
    # The server signs a notebook that it saves, so the copy is trusted.
    saved = server.request("/api/contents/original.ipynb")["content"]
    del saved["metadata"]["widgets"]
    server.request("/api/contents/copy.ipynb", "PUT", {"type": "notebook", "content": saved})
    page.evaluate("() => { jupyterapp.commands.execute('docmanager:open', {path: 'copy.ipynb'}) }")
    copy = page.locator(".nbprof-static:has(style)").nth(1)
    expect(copy.get_by_text("AdamW.step")).to_be_visible()


def test_beside_the_file_browser_all_is_in_sight_and_a_restart_is_explained(server, session):
    page, problems = session
    page.set_viewport_size({"width": 1280, "height": 720})
    notebook = start(server, page, "restart.ipynb", SET_UP, "samples.decoder(layers=12)")
    notebook.command("filebrowser:toggle-main")
    notebook.run(0)
    cell = notebook.run(1)
    row(cell, "model.embed").click()
    cell.get_by_role("tab", name="Icicle").click()
    chart(cell, "CPU time")
    cell.locator(".nbprof-live").evaluate("live => live.scrollIntoView()")
    for part in ("header", "grid", "charts", "details"):
        expect(cell.locator(f".nbprof-{part}")).to_be_in_viewport(ratio=0.99)

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    cell.get_by_role("tab", name="Timeline").click()
    expect(cell.locator(".nbprof-charts")).to_contain_text("run the cell again")
    row(cell, "model.layers").click()
    cell.get_by_role("tab", name="Top rows").click()
    chart(cell, "Self CPU time in model.layers")
    assert [problem for problem in problems if "Cannot send" in problem] == []


def test_charts_outlast_nbconvert_execute(browser, tmp_path, monkeypatch):
    for name, value in lab.jupyter_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    sources = (
        "from tests.ui import samples",
        "samples.hostile().plot()",
        "samples.decoder().plot('memory').show()",
    )
    lab.Lab(tmp_path, "nbconvert").create("charts.ipynb", sources)
    exporter = nbconvert.HTMLExporter()
    exporter.register_preprocessor(nbconvert.preprocessors.ExecutePreprocessor, enabled=True)
    html = tmp_path / "charts.html"
    html.write_text(exporter.from_filename(str(tmp_path / "charts.ipynb"))[0], encoding="utf-8")
    page, _ = lab.new_page(browser, html.as_uri())
    page.goto(html.as_uri())
    expect(page.locator(".gtitle")).to_contain_text(["CPU time of", "CPU tensor memory"])
    assert page.locator("img").count() == 0
    page.context.close()


def trust(notebook):
    notebook.page.evaluate("() => { jupyterapp.commands.execute('notebook:trust') }")
    notebook.page.get_by_role("button", name="Confirm Trusting").click()
    notebook.page.locator(".nbprof-static style").first.wait_for(state="attached")


def assert_static(page):
    plain, hostile = page.locator(".nbprof-static").nth(0), page.locator(".nbprof-static").nth(1)
    expect(plain.get_by_text("AdamW.step")).to_be_visible()
    expect(page.locator(".jp-OutputArea-output", has_text="The next output")).to_be_visible()
    projection = plain.get_by_text("attn", exact=True).first
    expect(projection).to_be_hidden()
    plain.locator("summary").nth(3).click()
    expect(projection).to_be_visible()
    for name in samples.HOSTILE[:6]:
        expect(hostile.get_by_text(name, exact=True).last).to_be_visible()
    assert hostile.locator("img, script, mjx-container").count() == 0
    expect(
        page.get_by_text("widget:").or_(page.get_by_text("Loading widget")).filter(visible=True)
    ).to_have_count(0)


def test_the_live_explorer_shows_private_text_that_the_saved_notebook_lacks(server, session):
    page, problems = session
    crash = (
        f"{SET_UP}\nfrom nbprof.model.summary import Failure\n"
        "p.summary.failure = Failure('ValueError', 'patient ' + 'record')\np"
    )
    notebook = start(server, page, "private.ipynb", crash)
    banner = notebook.run(0).locator(".nbprof-banner")
    expect(banner).to_contain_text("patient record", timeout=lab.TIMEOUT_MS)
    notebook.command("docmanager:save")
    text = (server.folder / "private.ipynb").read_text()
    models = json.loads(text)["metadata"]["widgets"][WIDGET_STATE]["state"].values()
    (packed,) = (buffer["data"] for model in models for buffer in model.get("buffers", ()))
    state = gzip.decompress(base64.b64decode(packed)).decode()
    assert "ValueError" in state and "patient record" not in state + text
    assert not problems
