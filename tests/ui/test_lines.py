"""Lines in the text, the Markdown and the explorer."""

import pytest
import torch
from torch import nn

import nbprof
from nbprof.model import schema
from tests.support.models import Does
from tests.support.synthetic import make_profile
from tests.ui.screen import chart, choose, press, row, selected

CELL = "Cell In[1]"
HOT = 'y = hot(x, "<img src=x> | *", with_a_long_list_of_options=True)'
CODE = ["def forward(self, x):", *(f"    v{n} = {n}" for n in range(20)), f"    {HOT}"]


def layers(hot_ms=(3.0, 5.0), first=10):
    """Two layers, whose last line has a quarter of its time in forward."""
    data = make_profile({"model": 0.0, "model/0": hot_ms[0] + 1, "model/1": hot_ms[1] + 1})._data()
    paths = data.df.path.tolist()[-2:]
    lines = []
    for path, ms in zip(paths, hot_ms, strict=True):
        lines.append([path, CELL, first + 21.0, "forward", HOT, 2, ms / 4, 3 * ms / 4])
        lines.append([path, None, float("nan"), None, None, 0, 1.0, 0.0])
    return nbprof.Profile(
        df=data.df,
        details={"path": data.df.path, "source_file": CELL, "source_line": float(first)},
        lines=dict(zip(schema.LINES, map(list, zip(*lines, strict=True)), strict=False)),
        sources={"path": paths[:1], "file": [CELL], "line": [first], "source": ["\n".join(CODE)]},
    )


def test_text_and_markdown_sum_a_line_over_its_rows():
    profile = layers()
    (text,) = [line for line in str(profile).splitlines() if line.startswith(CELL)]
    assert text.startswith("Cell In[1], line 31  8.00 ms") and text.endswith(HOT)
    assert f"{profile.df.path.iloc[-1]} and 1 more" in text
    assert r"&lt;img src=x&gt; \| \*" in profile.to_markdown(verbatim=True)


def test_a_comparison_follows_a_line_that_moved():
    text = str(nbprof.compare(layers(), layers((1.0, 1.0), first=20)))
    assert "Cell In[1], line 41  8.00 ms  2.00 ms  -6.00 ms" in text


@pytest.mark.browser
def test_the_list_leads_to_each_row_and_its_source(open_page):
    expect = pytest.importorskip("playwright.sync_api").expect
    profile = layers()
    first, second = profile.df.path.tolist()[-2:]
    page = open_page(profile)
    page.get_by_role("tab", name="Lines").click()
    entry = page.get_by_role("list", name="Costliest lines").get_by_role("button")
    expect(entry).to_have_text(f"8.00 ms{HOT}×2Cell In[1], line 31")
    source = page.get_by_role("group", name="Source")
    hot = source.locator("[data-line='31']")
    for path, figure in ((second, "5.00 ms"), (first, "3.00 ms")):
        entry.click()
        expect(selected(page)).to_have_attribute("data-path", path)
        expect(hot).to_contain_text(figure)
    expect(hot).to_contain_text(HOT)
    expect(source).to_contain_text("1.00 msOn no line")
    forward, backward = (bar.bounding_box() for bar in hot.locator(".nbprof-line-bar > *").all())
    assert backward["width"] / forward["width"] == pytest.approx(3, rel=0.05)

    expect(source).not_to_contain_text("v7 = 7")
    source.get_by_role("button", name="19 lines").click()
    expect(source).to_contain_text("v7 = 7")
    choose(page, "Phase", "Forward")
    expect(hot).to_contain_text("750 µs")


@pytest.mark.browser
def test_a_notebooks_class_shows_its_cell_and_code_without_lines(open_page):
    expect = pytest.importorskip("playwright.sync_api").expect
    full = layers()
    page = open_page(nbprof.Profile(df=full.df, details=full.details, sources=full.sources))
    row(page, full.df.path.iloc[-1]).click()
    details = page.get_by_role("region", name="Details")
    expect(details).to_contain_text("Cell In[1], line 10")
    expect(details).to_contain_text("v7 = 7")
    expect(page.get_by_role("tab", name="Lines")).to_have_count(0)


@pytest.mark.browser
def test_the_users_line_leads_with_its_childs_cost_also_with_a_step_chosen(open_page):
    expect = pytest.importorskip("playwright.sync_api").expect

    def forward(self, x):
        return self.wide(x)

    model, x = Does(forward, wide=nn.Linear(1, 2**18, bias=False)), torch.ones(1, 1)
    with nbprof.profile(lines=True) as p:
        for _ in range(3):
            model(x)
    page = open_page(p)
    page.get_by_role("tab", name="Steps").click()
    chart(page, "by step")
    page.locator(".barlayer .point").nth(1).hover(force=True)
    expect(page.locator(".hoverlayer")).to_contain_text("Step 1")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(".nbprof-chip")).to_contain_text("Step 1")
    press(page, "Memory")
    page.get_by_role("tab", name="Lines").click()
    first = page.get_by_role("list", name="Costliest lines").get_by_role("button").first
    expect(first).to_contain_text("1.00 MiBreturn self.wide(x)")
    first.click()
    source = page.get_by_role("group", name="Source")
    expect(source.locator("[aria-current]")).to_contain_text("1.00 MiB")
    expect(source).to_contain_text("over the whole run")
